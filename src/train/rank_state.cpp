#include "train/rank_state.hpp"

#include <ATen/ATen.h>
#include <hearth/device/log.hpp>

#include "io/crc32.hpp"
#include "ops/random_state.hpp"
#include "train/optimizer_fields.hpp"
#include "train/safetensors_file.hpp"
#include "train/sparse_storage.hpp"
#include "train/tensor_bytes.hpp"

namespace hearth::detail {
namespace {

/// Of a module's or an optimizer's larger tensors, the ranks compare only a grid.
constexpr int64_t kComparedWhole = 1 << 14;
constexpr int64_t kGridSide = 61;

std::string random_key(c10::Device device, int rank) {
  return c10::str(kRandomPart, '.', c10::DeviceTypeName(device.type(), /*lower_case=*/true), '.',
                  rank);
}

std::string rank_count_key(const StatePart& part) { return ".ranks." + part.name; }

std::string rank_prefix(const StatePart& part, int rank) {
  return rank == 0 ? part.name + '.' : c10::str(rank_count_key(part), '.', rank, '.');
}

std::vector<std::string> gather_from(Ranks* ranks, const std::string& own) {
  return ranks != nullptr ? ranks->gather(own) : std::vector{own};
}

/// An archive holds addresses, so the ranks cannot compare theirs.
bool is_archived(const StatePart& part) {
  return part.optimizer != nullptr && !is_plain(*part.optimizer);
}

/// BatchNorm's statistics differ between ranks by design.
bool may_differ(const StatePart& part, std::string_view key) {
  return part.module != nullptr && (key.ends_with("running_mean") || key.ends_with("running_var") ||
                                    key.ends_with("num_batches_tracked"));
}

int64_t fingerprint_of(const StatePart& part, const TensorMap& tensors) {
  const bool large = part.module != nullptr || part.optimizer != nullptr;
  uint32_t crc = 0;
  for (const auto& [key, tensor] : split_sparse(tensors)) {
    if (may_differ(part, key)) continue;
    at::Tensor compared = tensor.detach();
    for (int64_t dim = 0; large && dim < compared.dim() && compared.numel() > kComparedWhole; ++dim)
      compared = compared.slice(dim, 0, std::nullopt, compared.size(dim) / kGridSide + 1);
    crc = crc32(key, crc);
    stream_bytes(compared, [&](std::string_view bytes) { crc = crc32(bytes, crc); });
  }
  return crc;
}

std::string as_message(const TensorMap& tensors) {
  const FileOrder order = in_file_order(split_sparse(tensors), "TrainingState");
  std::string message = header_of(order, {}, "TrainingState");
  for (const auto& entry : order)
    stream_bytes(entry.second, [&](std::string_view bytes) { message += bytes; });
  return message;
}

}  // namespace

void together(Ranks* ranks, const std::function<void()>& work) {
  if (ranks == nullptr) return work();
  std::string failure;
  try {
    work();
  } catch (const std::exception& error) {
    failure = c10::str(message_of(error), " (on rank ", ranks->rank(), ")");
  }
  for (const std::string& message : ranks->gather(failure)) TORCH_CHECK(message.empty(), message);
}

void check_same_file(Ranks* ranks, const std::string& mark, const std::string& file) {
  for (const std::string& other : gather_from(ranks, mark)) {
    TORCH_CHECK(other == mark, file,
                ": the ranks see different files under this name; use a shared file system");
  }
}

TensorMap random_states(Ranks* ranks) {
  TensorMap states;
  const std::vector<c10::Device> devices = devices_in_use();
  const std::string kind = c10::DeviceTypeName(devices.back().type());
  const auto kinds = gather_from(ranks, kind);
  const bool alike = std::ranges::count(kinds, kind) == std::ssize(kinds);
  for (const c10::Device device : devices) {
    if (!device.is_cpu() && !alike) continue;
    const at::Tensor own = state_of(default_generator(device));
    // As `load` will. It reseeds cuDNN's RNN dropout, whose own state cannot be saved.
    set_state(default_generator(device), own);
    int rank = 0;
    for (const std::string& bytes : gather_from(ranks, std::string(bytes_of(own))))
      states[random_key(device, rank++)] = tensor_of(bytes);
  }
  return states;
}

void set_random_states(const StoredMap& states, int rank, uint64_t seed) {
  for (const c10::Device device : devices_in_use()) {
    at::Generator generator = default_generator(device);
    if (const auto saved = states.find(random_key(device, rank)); saved != states.end()) {
      set_state(generator, saved->second.read());
    } else {
      const std::scoped_lock lock(generator.mutex());
      generator.set_current_seed(seed + rank);
    }
  }
}

TensorMap collect_parts(Ranks* ranks, const StateParts& parts,
                        const std::vector<at::Tensor>& placed) {
  const int rank = rank_in(ranks);
  const int size = ranks != nullptr ? ranks->world_size() : 1;
  TensorMap all;
  TensorMap sent;  // Fingerprints under the bare names of parts, and this rank's own parts.
  std::string message;
  together(ranks, [&] {
    for (const auto& part : parts) {
      if (rank > 0 && !part->per_rank && is_archived(*part)) continue;
      const TensorMap tensors = part->save(placed);
      if (rank == 0) put_under(rank_prefix(*part, 0), tensors, all);
      if (part->per_rank) {
        all[rank_count_key(*part)] = at::scalar_tensor(size, at::kLong);
        if (rank > 0) put_under(rank_prefix(*part, rank), tensors, sent);
      } else if (size > 1 && !is_archived(*part)) {
        sent[part->name] = at::scalar_tensor(fingerprint_of(*part, tensors), at::kLong);
      }
    }
    if (size > 1) message = as_message(sent);
  });
  if (size == 1) return all;
  std::vector<std::string> messages = ranks->gather(message);
  together(ranks, [&] {
    for (int other = 1; rank == 0 && other < size; ++other) {
      const auto source = ByteSource::of_bytes("TrainingState", std::move(messages[other]));
      const TensorMap theirs = read_all(open_safetensors(source).tensors);
      put_under(".", under(".", theirs), all);
      for (const auto& part : parts) {
        const auto found = theirs.find(part->name);
        if (!sent.contains(part->name) || found == theirs.end() ||
            found->second.equal(sent.at(part->name)) || std::exchange(part->warned_of_ranks, true))
          continue;
        log(LogLevel::Warning,
            c10::str("TrainingState: \"", part->name, "\" differs between ranks 0 and ", other,
                     ", and all ranks will resume with rank 0's; add_per_rank or keep_per_rank "
                     "keeps each one's own"));
      }
    }
  });
  return all;
}

std::optional<StoredMap> saved_for_rank(const Ranks* ranks, const StatePart& part,
                                        const StoredMap& saved, Restore& restore) {
  const int size = ranks != nullptr ? ranks->world_size() : 1;
  const bool was_per_rank = saved.contains(rank_count_key(part));
  const int64_t count = was_per_rank ? read_named(saved, rank_count_key(part)).item<int64_t>() : 1;
  const std::string name = '"' + part.name + '"';
  if (part.per_rank && was_per_rank) {
    if (count != size) {
      restore.differences.push_back(
          {c10::str("the number of ranks is ", size, ", but ", name, " was saved for ", count),
           count < size ? "the further ranks keep their present values"
                        : "the further ranks' values are passed over"});
    }
    if (rank_in(ranks) >= count) return std::nullopt;
    return under(rank_prefix(part, rank_in(ranks)), saved);
  }
  if (part.per_rank ? size > 1 : count > 1) {
    restore.differences.push_back(
        {name + (part.per_rank ? " is kept for each rank, but was saved once"
                               : " was saved for each rank, but is not kept for each here"),
         "all ranks get rank 0's"});
  }
  return under(rank_prefix(part, 0), saved);
}

}  // namespace hearth::detail
