#include "plait/comm/collectives/collectives.h"

#include <algorithm>
#include <map>
#include <utility>

#include "plait/runtime/kernel/sum_order.h"

namespace plait::internal {
namespace {

class Gathering {
 public:
  Gathering(PlanBuilder& plan, std::span<const Operand> pieces, int axis)
      : plan_(plan), pieces_(pieces), axis_(axis), count_(Count(pieces)) {
    for (const Operand& piece : pieces) bounds_.push_back(bounds_.back() + piece.shape()[axis]);
    Shape shape = pieces[0].shape();
    shape[axis] = bounds_.back();
    for (int i = 0; i < count_; ++i) {
      wholes_.push_back(plan.New(plan.CompNodeOf(pieces[i]), pieces[i].dtype(), shape));
      transfers_.push_back({pieces[i], Range(i, i, 1)});
    }
  }

  std::vector<Operand> Direct() && {
    if (!AdmitsEveryPair()) return std::move(wholes_);
    for (int distance = 1; distance < count_; ++distance) {
      for (int i = 0; i < count_; ++i) {
        const int source = (i + distance) % count_;
        transfers_.push_back({pieces_[source], Range(i, source, 1)});
      }
      if (Count(transfers_) > kLongestExchange) Send();
    }
    Send();
    return std::move(wholes_);
  }

  std::vector<Operand> Ring() && {
    if (!AdmitsEveryPair()) return std::move(wholes_);
    Send();
    for (int held = 1; held < count_; ++held) Round(held, /*distance=*/1, /*wanted=*/1);
    return std::move(wholes_);
  }

  // Uses Bruck's schedule, which works for any count.
  std::vector<Operand> Doubling() && {
    Send();
    for (int held = 1; held < count_; held *= 2) Round(held, held, std::min(held, count_ - held));
    return std::move(wholes_);
  }

 private:
  // The number of copies grows as the square of the participants, and empty ones must not pile up.
  static constexpr int kLongestExchange = 1 << 16;

  bool AdmitsEveryPair() const {
    const auto has_elements = [](const Operand& piece) { return piece.layout.size() > 0; };
    return plan_.Admits(std::ranges::count_if(pieces_, has_elements) * count_);
  }

  // Participant i holds `held` pieces from piece i on, wrapping around. It takes the next `wanted`
  // pieces from the participant that is `distance` ahead.
  void Round(int held, int distance, int wanted) {
    for (int i = 0; i < count_; ++i) {
      const int peer = (i + distance) % count_;
      const int first = (i + held) % count_;
      const int before_wrap = std::min(wanted, count_ - first);
      transfers_.push_back({Range(peer, first, before_wrap), Range(i, first, before_wrap)});
      const int wrapped = wanted - before_wrap;
      transfers_.push_back({Range(peer, 0, wrapped), Range(i, 0, wrapped)});
    }
    Send();
  }

  void Send() { plan_.Exchange(std::exchange(transfers_, {})); }

  Operand Range(int place, int first, int count) const {
    return wholes_[place].Slice(axis_, bounds_[first], bounds_[first + count] - bounds_[first]);
  }

  PlanBuilder& plan_;
  const std::span<const Operand> pieces_;
  const int axis_;
  const int count_;
  std::vector<int64_t> bounds_ = {0};
  std::vector<Operand> wholes_;
  std::vector<PlanBuilder::Transfer> transfers_;  // It starts with each participant's own piece.
};

// Returns the size of the next round's teams: a factor of `count`, and a small one if there is any.
int RadixOf(int count) {
  for (int radix = kPieceLeaf; radix > 1; --radix) {
    if (count % radix == 0) return radix;
  }
  int radix = kPieceLeaf + 1;
  while (count % radix != 0) ++radix;
  return radix;
}

// Fills every vector of `sums` with the sum of the vectors `terms`. The participants form teams,
// whose members each add one share of the team's terms. Members of different teams that have the
// same share finish it between them, and then each team swaps shares. That moves as few bytes as
// one large team would, in N log N copies instead of N^2.
void SumShares(PlanBuilder& plan, std::span<const Operand> terms, std::span<const Operand> sums) {
  // Two participants move as many bytes if each adds everything, in one exchange instead of two.
  constexpr int64_t kMostBytesToAddTwice = 64 << 10;
  if (Count(terms) == 2 && terms[0].layout.bytes() <= kMostBytesToAddTwice) {
    const std::vector<Operand> both(terms.begin(), terms.end());
    return plan.Sum(
        std::array{PlanBuilder::Summation{both, sums[0]}, PlanBuilder::Summation{both, sums[1]}});
  }
  const int radix = RadixOf(Count(terms));
  const int teams = Count(terms) / radix;
  const int64_t length = terms[0].shape()[0];
  // A prime number of participants forms one team. Each pair of members needs two copies, their
  // waits and one addition.
  if (teams == 1 && !plan.Admits(5 * std::min<int64_t>(length, radix) * (radix - 1))) return;
  const auto share = [&](const Operand& vector, int member) {
    const int64_t begin = length * member / radix;
    return vector.Slice(0, begin, length * (member + 1) / radix - begin);
  };
  std::vector<PlanBuilder::Summation> in_teams;
  std::vector<std::vector<Operand>> team_sums(radix);
  std::vector<std::vector<Operand>> finished(radix);
  for (int member = 0; member < radix; ++member) {
    if (share(terms[0], member).layout.size() == 0) continue;
    for (int first = 0; first < Count(terms); first += radix) {
      auto& [shares, total] = in_teams.emplace_back();
      for (const Operand& term : terms.subspan(first, radix)) shares.push_back(share(term, member));
      const Operand& own = finished[member].emplace_back(share(sums[first + member], member));
      total = teams == 1 ? own : plan.New(plan.CompNodeOf(own), terms[0].dtype(), own.shape());
      team_sums[member].push_back(total);
    }
  }
  plan.Sum(in_teams);
  for (int member = 0; member < radix; ++member) {
    if (Count(finished[member]) > 1) SumShares(plan, team_sums[member], finished[member]);
  }
  std::vector<PlanBuilder::Transfer> swaps;
  for (int place = 0; place < Count(sums); ++place) {
    for (int member = 0; member < radix; ++member) {
      const int peer = place - place % radix + member;
      if (peer != place) swaps.push_back({share(sums[peer], member), share(sums[place], member)});
    }
  }
  plan.Exchange(swaps);
}

// Gives each of the terms' comp nodes the one at `root`. In each round, the holders double.
std::vector<Operand> Broadcast(PlanBuilder& plan, std::span<const Operand> terms, int root,
                               DType dtype) {
  const int count = Count(terms);
  std::vector<Operand> copies(count);
  copies[root] = plan.As(dtype, terms[root]);
  for (int held = 1; held < count; held *= 2) {
    std::vector<PlanBuilder::Transfer> round;
    for (int i = 0; i < std::min(held, count - held); ++i) {
      const int to = (root + held + i) % count;
      copies[to] = plan.New(plan.CompNodeOf(terms[to]), dtype, terms[to].shape());
      round.push_back({copies[(root + i) % count], copies[to]});
    }
    plan.Exchange(round);
  }
  return copies;
}

}  // namespace

std::vector<Operand> AllGather(PlanBuilder& plan, std::span<const Operand> pieces, int axis,
                               GatherSchedule schedule) {
  // Direct copies wait for nothing but their sources; with more participants there are too many.
  constexpr size_t kMostDirect = 8;
  if (schedule == GatherSchedule::kAuto) {
    schedule = pieces.size() <= kMostDirect ? GatherSchedule::kDirect : GatherSchedule::kDoubling;
  }
  Gathering gathering(plan, pieces, axis);
  if (schedule == GatherSchedule::kDirect) return std::move(gathering).Direct();
  if (schedule == GatherSchedule::kRing) return std::move(gathering).Ring();
  return std::move(gathering).Doubling();
}

void ReduceScatter(PlanBuilder& plan, std::span<const Operand> terms, int axis,
                   std::span<const Operand> parts) {
  std::map<int, std::vector<Operand>> by_comp_node;
  for (const Operand& term : terms) by_comp_node[plan.CompNodeOf(term)].push_back(term);
  std::vector<Operand> sums;
  for (const auto& [comp_node, local] : by_comp_node) {
    if (local.size() == 1) {
      sums.push_back(local[0]);
    } else {
      const DType dtype = IsHalf(local[0].dtype()) ? DType::kF32 : local[0].dtype();
      plan.Sum(local, sums.emplace_back(plan.New(comp_node, dtype, local[0].shape())));
    }
  }
  // Each term of a part takes a copy, a wait and an addition.
  const auto wanted = [](const Operand& part) {
    return part.buffer != kNone && part.layout.size() > 0;
  };
  if (!plan.Admits(3 * std::ranges::count_if(parts, wanted) * (Count(sums) - 1))) return;
  std::vector<PlanBuilder::Summation> dealt;
  int64_t begin = 0;
  for (const Operand& part : parts) {
    const int64_t first = std::exchange(begin, begin + part.shape()[axis]);
    if (!wanted(part)) continue;
    std::vector<Operand> slices = sums;
    for (Operand& slice : slices) slice = slice.Slice(axis, first, part.shape()[axis]);
    dealt.push_back({std::move(slices), part});
  }
  plan.Sum(dealt);
}

std::vector<Operand> AllReduce(PlanBuilder& plan, std::span<const Operand> terms, DType dtype) {
  const auto counts = [&](const Operand& term) { return !plan.IsNothing(term); };
  if (std::ranges::count_if(terms, counts) == 1) {
    const auto root = std::ranges::find_if(terms, counts) - terms.begin();
    return Broadcast(plan, terms, static_cast<int>(root), dtype);
  }
  const Shape flat = {terms[0].layout.size()};
  std::vector<Operand> vectors;
  std::vector<Operand> sums;
  for (const Operand& term : terms) {
    vectors.push_back(plan.Reshape(term, flat));
    sums.push_back(plan.New(plan.CompNodeOf(term), dtype, flat));
  }
  SumShares(plan, vectors, sums);
  for (Operand& sum : sums) sum = plan.Reshape(sum, terms[0].shape());
  return sums;
}

std::vector<Operand> RingShift(PlanBuilder& plan, std::span<const Operand> ring) {
  std::vector<Operand> shifted;
  std::vector<PlanBuilder::Transfer> transfers;
  shifted.reserve(ring.size());
  transfers.reserve(ring.size());
  for (size_t i = 0; i < ring.size(); ++i) {
    const Operand& next = ring[(i + 1) % ring.size()];
    shifted.push_back(plan.New(plan.CompNodeOf(ring[i]), next.dtype(), next.shape()));
    transfers.push_back({next, shifted.back()});
  }
  plan.Exchange(transfers);
  return shifted;
}

}  // namespace plait::internal
