// Defines the cache that holds plans.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

namespace plait::internal {

// The cache evicts the least recently used values. Any thread may use it.
template <class Key, class Value>
class LruCache {
 public:
  LruCache(int64_t most_bytes, int most_values)
      : most_bytes_(most_bytes), most_values_(most_values) {}

  std::shared_ptr<const Value> Find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::key);
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->value;
  }

  void Add(Key key, std::shared_ptr<const Value> value, int64_t bytes) {
    std::list<Entry> dropped;  // Destroying a plan may wait for a GPU, so these outlive the lock.
    const std::scoped_lock lock(mutex_);
    if (bytes > most_bytes_ || std::ranges::count(entries_, key, &Entry::key) > 0) return;
    entries_.push_front({std::move(key), std::move(value), bytes});
    for (bytes_ += bytes; bytes_ > most_bytes_ || std::ssize(entries_) > most_values_;) {
      bytes_ -= entries_.back().bytes;
      dropped.splice(dropped.end(), entries_, std::prev(entries_.end()));
    }
  }

  int count() const {
    const std::scoped_lock lock(mutex_);
    return static_cast<int>(entries_.size());
  }
  int64_t bytes() const {
    const std::scoped_lock lock(mutex_);
    return bytes_;
  }
  int64_t most_bytes() const { return most_bytes_; }

 private:
  struct Entry {
    Key key;
    std::shared_ptr<const Value> value;
    int64_t bytes;
  };

  const int64_t most_bytes_;
  const int most_values_;
  mutable std::mutex mutex_;
  std::list<Entry> entries_;  // The most recently used is first.
  int64_t bytes_ = 0;
};

}  // namespace plait::internal
