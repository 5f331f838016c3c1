// Tells one graph from another, so that a run does not resume on other data.
#pragma once

#include <c10/util/hash.h>
#include <hearth/data/graph_files.hpp>

#include "features.hpp"

namespace example {

/// Of the features it reads only a sample, since they may be larger than memory.
inline size_t fingerprint(const hearth::data::NodeDataset& data) {
  const at::Tensor rows = sample_of_rows(data.features);
  const at::Tensor values = rows.is_sparse() ? rows.coalesce().values() : rows;
  size_t digest = 0;
  for (const at::Tensor& part : {data.edge_index, data.edge_weight, values, data.labels, data.train,
                                 data.validation, data.test}) {
    if (!part.defined()) continue;
    const at::Tensor words = part.contiguous().flatten().view(at::kInt);
    digest = c10::hash_combine(digest, words.numel());
    for (const int32_t word : c10::ArrayRef(words.const_data_ptr<int32_t>(), words.numel()))
      digest = c10::hash_combine(digest, word);
  }
  return digest;
}

}  // namespace example
