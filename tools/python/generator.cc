// Defines conversations with a language model.
#include <absl/status/status_macros.h>

#include "plait/tools/python/calls.h"
#include "plait/tools/python/module.h"
#include "plait/tools/python/session.h"

namespace plait::python {
namespace {

class Conversation {
 public:
  Conversation(const OpenSession& open, int64_t capacity, int64_t chunk)
      : generator_(
            ResultWithoutGil([&] { return Generator::Create(open.session, {capacity, chunk}); })) {}

  Conversation(const Batcher& batcher, int64_t capacity, int64_t chunk)
      : generator_(Check(Generator::Create(batcher, {capacity, chunk}))) {}

  void Append(const std::vector<int64_t>& tokens) {
    const InUse use = Use();
    WithoutGil([&] { return generator_.Append(tokens); });
  }

  int64_t Next(const Sampling& sampling, const RunSettings* settings) {
    const InUse use = Use();
    int64_t token = 0;
    RunWithoutGil(settings, [&](const RunOptions& options) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(token, generator_.Next(sampling, options));
      return absl::OkStatus();
    });
    return token;
  }

  void Truncate(int64_t count) {
    const InUse use = Use();
    if (count < 0) Check(BadArgument("cannot keep ", count, " tokens"));
    generator_.Truncate(std::min(count, std::ssize(generator_.tokens())));
  }

  std::vector<int64_t> Tokens() {
    const InUse use = Use();
    return {generator_.tokens().begin(), generator_.tokens().end()};
  }

  nb::typed<nb::object, nb::any> Logits() {
    const InUse use = Use();
    const std::span<const float> logits = generator_.logits();
    return ToNumpy(Check(Tensor::Of<float>({std::ssize(logits)}, {logits.begin(), logits.end()})));
  }

 private:
  InUse Use() { return {&in_use_, "generator"}; }

  Generator generator_;
  bool in_use_ = false;
};

}  // namespace

void DefineGenerators(nb::module_& module) {
  nb::class_<Sampling>(module, "Sampling").def(nb::init<double, int64_t, double, uint64_t>());
  nb::class_<Conversation>(module, "Generator")
      .def(nb::init<const OpenSession&, int64_t, int64_t>())
      .def(nb::init<const Batcher&, int64_t, int64_t>())
      .def("append", &Conversation::Append)
      .def("next", &Conversation::Next, nb::arg(), nb::arg().none())
      .def("truncate", &Conversation::Truncate)
      .def("tokens", &Conversation::Tokens)
      .def("logits", &Conversation::Logits);
}

}  // namespace plait::python
