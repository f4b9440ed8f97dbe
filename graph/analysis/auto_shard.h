// Choosing placements.
#pragma once

#include "plait/graph/ir/graph.h"

namespace plait {

// Splits the batch, which is the first axis of the inputs, over the mesh axis "dp". Over "tp" it
// splits each pair of weights whose inner axis no operator needs whole: the heads of attention and
// the hidden units of an MLP, and the states that hold those. Over "sp" it splits the inputs'
// sequence, along which attention then runs as a ring. A var that is already placed on such an axis
// is left alone.
//
// The choice serves all sizes of the named dims. Give `dims` only if the graph accepts so few
// sizes that Plait finds none.
absl::Status AutoShard(Graph& graph, const DimSizes& dims = {});

}  // namespace plait
