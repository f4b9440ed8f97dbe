// Everything that stands in the way of importing a model.
#pragma once

#include <map>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "plait/ops/onnx/refusal.h"

namespace plait::internal::onnx {

// This is thrown by a step that needs a value which an obstacle kept from being made. It adds
// nothing to the message.
struct Blocked : std::exception {};

class Obstacles {
 public:
  void AddOperator(const std::string& op) { operators_.insert(op); }
  // `kind` is an operator, or a word such as "input". Both may be empty for the whole model.
  void Add(const std::string& name, std::string_view kind, const absl::Status& why);

  // Runs `body`, and returns whether it finished.
  template <class Body>
  bool Attempt(const std::string& name, std::string_view kind, const Body& body) {
    try {
      body();
      return true;
    } catch (const Blocked&) {
      return false;
    } catch (const Refusal& refusal) {
      Add(name, kind, refusal.status);
    } catch (const std::logic_error&) {
      Add(name, kind, BadInput("its inputs and attributes do not fit together"));
    }
    return false;
  }

  // Returns one error that lists them all. Places that have the same obstacle share an entry.
  absl::Status status() const;

 private:
  struct Entry {
    std::string first_name;
    std::string kind;
    absl::Status why;
    std::set<std::string> names;
  };

  std::set<std::string> operators_;
  std::vector<Entry> entries_;
  std::map<std::string, int> entry_of_;
};

}  // namespace plait::internal::onnx
