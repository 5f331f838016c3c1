#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <hearth/models/causal_lm.hpp>
#include <hearth/models/packed_rows.hpp>

#include <algorithm>
#include <map>

namespace hearth::models {
namespace {

int64_t places_of(const TokenDocument& document) { return std::ssize(document.ids) - 1; }

int64_t targets_of(const TokenDocument& document) {
  return std::ssize(document.ids) - document.first_target;
}

void check_document(const TokenDocument& document, size_t index, int64_t context) {
  TORCH_CHECK(document.first_target >= 1 && targets_of(document) >= 1, "PackedRows: document ",
              index, " has ", document.ids.size(), " tokens and a first_target of ",
              document.first_target, "; expected the index of a token after the first");
  TORCH_CHECK(places_of(document) <= context, "PackedRows: document ", index,
              " needs a context of ", places_of(document), ", but the context is ", context);
  TORCH_CHECK(std::ranges::min(document.ids) >= 0, "PackedRows: document ", index,
              " holds a negative id");
}

}  // namespace

PackedRows::PackedRows(std::vector<TokenDocument> documents, int64_t context) {
  for (size_t i = 0; i < documents.size(); ++i) {
    check_document(documents[i], i, context);
    target_count_ += targets_of(documents[i]);
    largest_id_ = std::max(largest_id_, std::ranges::max(documents[i].ids));
  }
  std::ranges::stable_sort(documents, std::greater(), places_of);
  std::multimap<int64_t, size_t> rows_by_room;
  for (TokenDocument& document : documents) {
    auto tightest = rows_by_room.lower_bound(places_of(document));
    if (tightest == rows_by_room.end()) {
      tightest = rows_by_room.emplace(context, rows_.size());
      rows_.emplace_back();
    }
    const auto [room, row] = *tightest;
    rows_by_room.erase(tightest);
    rows_by_room.emplace(room - places_of(document), row);
    rows_[row].push_back(std::move(document));
  }
}

const std::vector<TokenDocument>& PackedRows::row(int64_t index) const {
  TORCH_CHECK(index >= 0 && index < size(), "PackedRows: there is no row ", index, " among ",
              size());
  return rows_[index];
}

TokenBatch PackedRows::batch(const at::Tensor& rows) const {
  TORCH_CHECK(rows.dim() == 1 && rows.scalar_type() == at::kLong && rows.is_cpu(),
              "PackedRows: rows is ", rows.toString(), rows.sizes(),
              "; expected a list of int64 on the CPU");
  const auto indices = rows.accessor<int64_t, 1>();
  const int64_t count = indices.size(0);
  int64_t length = 0;
  bool packed = false;
  for (int64_t b = 0; b < count; ++b) {
    int64_t places = 0;
    for (const TokenDocument& document : row(indices[b])) places += places_of(document);
    length = std::max(length, places);
    packed = packed || row(indices[b]).size() > 1;
  }

  TokenBatch batch{.ids = at::zeros({count, length}, at::kLong),
                   .targets = at::full({count, length}, kIgnoredTarget, at::kLong),
                   .documents = at::zeros({count, length}, at::kLong)};
  for (int64_t b = 0; b < count; ++b) {
    int64_t* ids = batch.ids.mutable_data_ptr<int64_t>() + b * length;
    int64_t* targets = batch.targets.mutable_data_ptr<int64_t>() + b * length;
    int64_t* numbers = batch.documents.mutable_data_ptr<int64_t>() + b * length;
    int64_t start = 0;
    int64_t number = 0;
    for (const TokenDocument& document : row(indices[b])) {
      std::copy_n(document.ids.begin(), places_of(document), ids + start);
      std::copy_n(document.ids.begin() + document.first_target, targets_of(document),
                  targets + start + document.first_target - 1);
      std::fill_n(numbers + start, places_of(document), number++);
      start += places_of(document);
      batch.target_count += targets_of(document);
    }
    std::fill(numbers + start, numbers + length, number);  // The padding is one more document.
  }
  if (!packed) batch.documents.reset();
  return batch;
}

/// FNV-1a, a number at a time. Checkpoints store it, so it must never change.
uint64_t PackedRows::fingerprint() const {
  uint64_t hash = 0xcbf29ce484222325U;
  const auto add = [&](uint64_t number) { hash = (hash ^ number) * 0x100000001b3U; };
  for (const auto& documents : rows_) {
    add(documents.size());
    for (const TokenDocument& document : documents) {
      add(document.ids.size());
      add(document.first_target);
      for (const int64_t id : document.ids) add(id);
    }
  }
  return hash;
}

}  // namespace hearth::models
