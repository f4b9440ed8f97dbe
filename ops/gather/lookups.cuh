// The description of the table and the ids that gather's forward and backward kernels share.
#pragma once

#include "plait/ops/gather/kernels.h"
#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal::cuda {

struct Lookups {
  // `inner` counts packs of `width` elements.
  Lookups(const TablePiece& given, const Layout& table, const Layout& id_list, int64_t width)
      : piece(given),
        outer(table.shape[0]),
        rows(table.shape[1]),
        inner(table.shape[2] / width),
        count(id_list.size()),
        by_rows(rows),
        by_inner(inner),
        by_count(count) {}

  void Bind(const Stream& stream) {
    ids = stream.input<int64_t>(1);
    device_error = stream.device_error();
  }

  // Returns the row of this piece that the id at `position` names, or `rows` if there is none.
  __device__ int64_t RowOf(int64_t position) const {
    const int64_t id = ids[position];
    if (!piece.Accepts(id)) {
      device_error->Raise(id);
      return rows;
    }
    const int64_t row = piece.RowOf(id);
    return row >= 0 && row < rows ? row : rows;
  }

  TablePiece piece;
  int64_t outer, rows, inner, count;
  Divisor by_rows, by_inner, by_count;
  const int64_t* ids = nullptr;
  DeviceError* device_error = nullptr;
};

}  // namespace plait::internal::cuda
