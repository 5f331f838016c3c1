// The ranks' share in saving and loading a TrainingState. Everywhere, `ranks` may be null.
#pragma once

#include "train/state_part.hpp"

namespace hearth::detail {

inline constexpr const char* kRandomPart = "random";

inline int rank_in(const Ranks* ranks) { return ranks != nullptr ? ranks->rank() : 0; }

/// Runs `work`, and throws on every rank if it threw on any.
void together(Ranks* ranks, const std::function<void()>& work);

/// Throws on every rank unless all have the same `mark`.
void check_same_file(Ranks* ranks, const std::string& mark, const std::string& file);

/// The default generators of every rank.
TensorMap random_states(Ranks* ranks);

/// A rank or a device that the saved run lacked starts afresh, from `seed`.
void set_random_states(const StoredMap& states, int rank, uint64_t seed);

/// On rank 0, its parts and the other ranks' own. It warns, once for each, of parts in which the
/// ranks differ and that they do not keep their own of.
TensorMap collect_parts(Ranks* ranks, const StateParts& parts,
                        const std::vector<at::Tensor>& placed);

/// What this rank is to load into the part, or nothing if it is to keep what it has.
std::optional<StoredMap> saved_for_rank(const Ranks* ranks, const StatePart& part,
                                        const StoredMap& saved, Restore& restore);

}  // namespace hearth::detail
