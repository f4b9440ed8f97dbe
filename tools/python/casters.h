// Every file of the module includes this, so that all convert types in the same way.
#pragma once

// IWYU pragma: begin_exports
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "plait/plait.h"
// IWYU pragma: end_exports

namespace nb = nanobind;

// A dim is an int, or a str that holds a name or a formula.
template <>
struct nanobind::detail::type_caster<plait::Dim> {
  NB_TYPE_CASTER(plait::Dim, const_name("int | str"))

  // NOLINTBEGIN(readability-identifier-naming)
  bool from_python(handle source, uint8_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value = {};
    return try_cast(source, value.name) ? value.named() : try_cast(source, value.size);
  }
  static handle from_cpp(const plait::Dim& dim, rv_policy /*policy*/, cleanup_list* /*cleanup*/) {
    return (dim.named() ? cast(dim.name) : cast(dim.size)).release();
  }
  // NOLINTEND(readability-identifier-naming)
};
