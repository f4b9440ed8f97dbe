// Runs several kernels as one, taking each tile through all of them.
#pragma once

#include <string>
#include <vector>

#include "plait/runtime/kernel/kernel.h"

namespace plait::internal::cpu {

class ChainKernel {
 public:
  // Says where a stage finds an operand.
  struct Place {
    enum Kind : uint8_t { kInput, kOutput, kScratch };

    Kind kind;
    int index;  // It indexes the chain's inputs or outputs, or the stage that fills the scratch.
  };

  // The outputs of all stages have one rank, and the same sizes along the axes that may be cut.
  struct Stage {
    Kernel kernel;
    Signature signature;
    Tiling tiling;
    std::vector<Place> places;  // The inputs come first, then the output.
  };

  static constexpr int kMaxStages = 8;
  static constexpr int kMaxOperands = 8;  // This limit is for one stage.

  // `units` are the cuts that all stages allow.
  ChainKernel(std::vector<Stage> stages, const Shape& units, int team);

  std::string_view name() const { return name_; }
  int64_t ScratchBytes(const Signature& signature) const;
  absl::StatusOr<KernelFn> ForCpu(const Signature& signature) const;

 private:
  const Shape& whole() const { return stages_[0].signature.outputs[0].shape; }
  int64_t tiles() const;
  int64_t SizeIn(const Stage& stage, int operand, const Shape& tile) const;
  int CheapestCut(const Shape& units) const;
  std::vector<Shape> TileShapes() const;
  Signature SignatureFor(const Stage& stage, const Shape& tile) const;

  std::vector<Stage> stages_;
  std::string name_;
  Shape tile_;
  int64_t work_ = 0;
  // It has an offset for each stage's output, then for stages' own use.
  std::vector<int64_t> scratch_at_;
};

}  // namespace plait::internal::cpu
