#include "ops/attention/rules.hpp"

#include <algorithm>
#include <cstring>
#include <unordered_map>

namespace hearth::detail {
namespace {

Cover judge(bool none, bool all) {
  if (none) return Cover::Empty;
  return all ? Cover::Full : Cover::Unknown;
}

int64_t modulo(int64_t a, int64_t n) { return (a % n + n) % n; }

template <class F>
uint64_t bits_where(Span keys, const F& keeps) {
  uint64_t bits = 0;
  for (int64_t j = keys.first; j <= keys.last; ++j) bits |= uint64_t{keeps(j)} << (j - keys.first);
  return bits;
}

/// Farther than any length, and safe to add to one.
constexpr int64_t kFar = int64_t{1} << 40;

void check_count(const char* name, int64_t value) {
  TORCH_CHECK(value >= 1 && value <= kFar, "AttentionMask: ", name, " is ", value,
              "; expected 1 to 2^40");
}

at::Tensor host_copy(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.to(at::kCPU, dtype, /*non_blocking=*/false, /*copy=*/true,
                   at::MemoryFormat::Contiguous);
}

at::Tensor host_integers(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined() && at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false),
              "AttentionMask: ", name, " must be a tensor of integers");
  return host_copy(tensor, at::kLong);
}

struct Window final : MaskRule {
  int64_t left = 0;
  int64_t right = 0;
  bool top_left = false;

  [[nodiscard]] Span seen(const MaskPlane& plane, int64_t query) const {
    const int64_t p = top_left ? query : plane.position(query);
    return {p - left, p + right};
  }
  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const override {
    const Span first = seen(plane, queries.first);
    const Span last = seen(plane, queries.last);
    return judge(keys.last < first.first || keys.first > last.last,
                 keys.first >= last.first && keys.last <= first.last);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    const Span span = seen(plane, query);
    return bit_span(span.first - keys.first, span.last - keys.first);
  }
};

/// Runs of `width` keys, `period` apart. One ends at each query's position, or else at key -1.
struct Periodic final : MaskRule {
  Periodic(int64_t period, int64_t width, bool follows_query)
      : period(period), width(width), follows_query(follows_query) {
    for (int64_t j = 0; j < 64; j += period) starts |= uint64_t{1} << j;
  }

  /// How far past `key` the next run ends.
  [[nodiscard]] int64_t to_end(const MaskPlane& plane, int64_t query, int64_t key) const {
    return modulo((follows_query ? plane.position(query) : -1) - key, period);
  }
  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const override {
    const int64_t drift = follows_query ? queries.last - queries.first : 0;
    const int64_t end = to_end(plane, queries.first, keys.first);
    const int64_t count = keys.last - keys.first + 1;
    return judge(end + drift < period && end - width >= count - 1,
                 width >= period || (drift == 0 && end < width && end >= count - 1));
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    int64_t end = to_end(plane, query, keys.first);
    if (width == 1) return end < 64 ? starts << end : 0;
    uint64_t bits = 0;
    for (; end - width < 63; end += period) bits |= bit_span(end - width + 1, end);
    return bits;
  }

  int64_t period;
  int64_t width;
  bool follows_query;
  uint64_t starts = 0;
};

struct Global final : MaskRule {
  std::vector<int64_t> positions;  // ascending, each once

  [[nodiscard]] int64_t count_in(Span span) const {
    return std::ranges::upper_bound(positions, span.last) -
           std::ranges::lower_bound(positions, span.first);
  }
  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const override {
    const int64_t rows = count_in({plane.position(queries.first), plane.position(queries.last)});
    const int64_t columns = count_in(keys);
    return judge(rows + columns == 0,
                 rows > queries.last - queries.first || columns > keys.last - keys.first);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    if (std::ranges::binary_search(positions, plane.position(query))) return ~uint64_t{0};
    uint64_t bits = 0;
    for (auto j = std::ranges::lower_bound(positions, keys.first);
         j != positions.end() && *j <= keys.last; ++j) {
      bits |= uint64_t{1} << (*j - keys.first);
    }
    return bits;
  }
};

struct Documents final : MaskRule {
  struct Token {
    int64_t id;
    Span extent;  ///< From the first token with this id to the last.
    bool unbroken;
  };

  int64_t length = 0;
  std::vector<Token> tokens;

  [[nodiscard]] const Token& token(const MaskPlane& plane, int64_t position) const {
    return tokens[(batch > 1 ? plane.b : 0) * length + position];
  }
  void check(int64_t queries, int64_t keys) const override {
    TORCH_CHECK(keys == length && queries <= keys, "AttentionMask: there are ", length,
                " document ids for ", queries, " queries and ", keys,
                " keys; expected one for each key, and no more queries than keys");
  }
  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const override {
    bool none = true;
    bool all = true;
    for (int64_t query = queries.first; query <= queries.last && (none || all); ++query) {
      const Token& t = token(plane, plane.position(query));
      none = none && (keys.last < t.extent.first || keys.first > t.extent.last);
      all = all && t.unbroken && keys.first >= t.extent.first && keys.last <= t.extent.last;
    }
    return judge(none, all);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    const Token& t = token(plane, plane.position(query));
    if (t.unbroken) return bit_span(t.extent.first - keys.first, t.extent.last - keys.first);
    return bits_where(keys, [&](int64_t j) { return token(plane, j).id == t.id; });
  }
};

struct Padding final : MaskRule {
  std::vector<int64_t> lengths;

  [[nodiscard]] int64_t length(const MaskPlane& plane) const {
    return lengths[batch > 1 ? plane.b : 0];
  }
  void check(int64_t /*queries*/, int64_t keys) const override {
    for (size_t b = 0; b < lengths.size(); ++b) {
      TORCH_CHECK(lengths[b] >= 0 && lengths[b] <= keys, "AttentionMask: lengths[", b, "] is ",
                  lengths[b], "; expected 0 to ", keys, ", the number of keys");
    }
  }
  [[nodiscard]] Cover cover(const MaskPlane& plane, Span /*queries*/, Span keys) const override {
    return judge(keys.first >= length(plane), keys.last < length(plane));
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t /*query*/, Span keys) const override {
    return bit_span(0, length(plane) - 1 - keys.first);
  }
};

/// A bool array, each of whose entries stands for a square of `size` by `size`.
struct Array final : MaskRule {
  at::Tensor keep;
  const uint8_t* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t size = 1;

  [[nodiscard]] const uint8_t* line(const MaskPlane& plane, int64_t index) const {
    const int64_t own = (batch > 1 ? plane.b : 0) * heads + (heads > 1 ? plane.h : 0);
    return data + (own * rows + (rows > 1 ? index : 0)) * columns;
  }
  void check(int64_t queries, int64_t keys) const override {
    const int64_t down = (queries + size - 1) / size;
    const int64_t across = (keys + size - 1) / size;
    TORCH_CHECK((rows == down || rows == 1) && columns == across, "AttentionMask: the ",
                size > 1 ? "layout" : "mask", " ends in [", rows, ", ", columns, "]; expected [",
                down, ", ", across, "] for ", queries, " queries and ", keys, " keys");
  }
  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const override {
    if (size < 8) return Cover::Unknown;  // Looking would cost as much as reading the rows.
    bool none = true;
    bool all = true;
    for (int64_t i = queries.first / size; i <= queries.last / size; ++i) {
      const uint8_t* entries = line(plane, i);
      for (int64_t j = keys.first / size; j <= keys.last / size && (none || all); ++j)
        (entries[j] != 0 ? none : all) = false;
    }
    return judge(none, all);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    const uint8_t* entries = line(plane, query / size);
    uint64_t bits = 0;
    if (size > 1 || keys.last - keys.first < 63) {
      for (int64_t j = keys.first / size; j <= keys.last / size; ++j) {
        if (entries[j] != 0)
          bits |= bit_span(j * size - keys.first, (j + 1) * size - 1 - keys.first);
      }
      return bits;
    }
    for (int byte = 0; byte < 8; ++byte) {
      uint64_t eight = 0;
      std::memcpy(&eight, entries + keys.first + 8 * byte, 8);
      bits |= (eight * 0x0102040810204080U >> 56) << (8 * byte);  // Gathers each byte's lowest bit.
    }
    return bits;
  }
};

struct Combined final : MaskRule {
  Rule a;
  Rule b;
  bool both = false;

  void check(int64_t queries, int64_t keys) const override {
    a->check(queries, keys);
    b->check(queries, keys);
  }
  [[nodiscard]] Cover cover(const MaskPlane& plane, Span queries, Span keys) const override {
    const Cover first = a->cover(plane, queries, keys);
    if (first == (both ? Cover::Empty : Cover::Full)) return first;
    const Cover second = b->cover(plane, queries, keys);
    return both ? std::min(first, second) : std::max(first, second);
  }
  [[nodiscard]] uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const override {
    const uint64_t first = a->row(plane, query, keys);
    const uint64_t second = b->row(plane, query, keys);
    return both ? first & second : first | second;
  }
};

}  // namespace

Rule window_rule(std::optional<int64_t> left, std::optional<int64_t> right, Alignment alignment) {
  TORCH_CHECK(left.value_or(0) >= 0 && right.value_or(0) >= 0, "AttentionMask: a window reaches ",
              std::min(left.value_or(0), right.value_or(0)),
              " keys; expected 0 or more, or no value for no bound");
  auto rule = std::make_shared<Window>();
  rule->left = std::min(left.value_or(kFar), kFar);
  rule->right = std::min(right.value_or(kFar), kFar);
  rule->top_left = alignment == Alignment::TopLeft;
  return rule;
}

Rule dilated_rule(int64_t step) {
  check_count("step", step);
  return std::make_shared<Periodic>(step, 1, true);
}

Rule strided_rule(int64_t stride, int64_t width) {
  check_count("stride", stride);
  TORCH_CHECK(width >= 1 && width <= stride, "AttentionMask: width is ", width,
              "; expected 1 to the stride, ", stride);
  return std::make_shared<Periodic>(stride, width, false);
}

Rule global_rule(std::vector<int64_t> positions) {
  std::ranges::sort(positions);
  TORCH_CHECK(positions.empty() || positions[0] >= 0, "AttentionMask: a global token is at ",
              positions[0], "; expected 0 or more");
  positions.erase(std::ranges::unique(positions).begin(), positions.end());
  auto rule = std::make_shared<Global>();
  rule->positions = std::move(positions);
  return rule;
}

Rule documents_rule(const at::Tensor& ids) {
  const at::Tensor host = host_integers("ids", ids);
  TORCH_CHECK(host.dim() == 1 || host.dim() == 2, "AttentionMask: ids has shape ", host.sizes(),
              "; expected [Lk] or [B, Lk]");
  auto rule = std::make_shared<Documents>();
  rule->batch = host.dim() == 2 ? host.size(0) : 1;
  rule->length = host.size(-1);
  for (int64_t b = 0; b < rule->batch; ++b) {
    const int64_t* id = host.const_data_ptr<int64_t>() + b * rule->length;
    std::unordered_map<int64_t, Documents::Token> known;
    for (int64_t j = 0; j < rule->length; ++j) {
      Documents::Token& token =
          known.try_emplace(id[j], Documents::Token{id[j], {j, j}, true}).first->second;
      token.unbroken = token.unbroken && j <= token.extent.last + 1;
      token.extent.last = j;
    }
    for (int64_t j = 0; j < rule->length; ++j) rule->tokens.push_back(known.at(id[j]));
  }
  return rule;
}

Rule padding_rule(const at::Tensor& lengths) {
  const at::Tensor host = host_integers("lengths", lengths);
  TORCH_CHECK(host.dim() == 1, "AttentionMask: lengths has shape ", host.sizes(), "; expected [B]");
  auto rule = std::make_shared<Padding>();
  rule->batch = host.numel();
  rule->lengths.assign(host.const_data_ptr<int64_t>(),
                       host.const_data_ptr<int64_t>() + host.numel());
  return rule;
}

Rule array_rule(const at::Tensor& keep, int64_t size, bool copy) {
  check_count("size", size);
  TORCH_CHECK(keep.defined() && keep.layout() == at::kStrided,
              "AttentionMask: expected a dense bool tensor");
  TORCH_CHECK(keep.scalar_type() == at::kBool, "AttentionMask: the mask has type ",
              keep.scalar_type(),
              "; pass a bool tensor where true keeps, or pass additive scores as the bias");
  TORCH_CHECK(keep.dim() == 2 || keep.dim() == 4, "AttentionMask: the mask has shape ",
              keep.sizes(), "; pass [Lq, Lk] or [B, H, Lq, Lk]",
              keep.dim() == 3
                  ? ": mask.unsqueeze(1) for one per sample, or mask.unsqueeze(0) for one per head"
                  : "");
  at::Tensor array = keep.dim() == 2 ? keep.unsqueeze(0).unsqueeze(0) : keep;
  for (int64_t dim = 0; dim < 3; ++dim) {
    if (array.stride(dim) == 0 && array.size(dim) > 1)
      array = array.narrow(dim, 0, 1);  // It was expanded.
  }
  auto rule = std::make_shared<Array>();
  rule->keep = copy ? host_copy(array, at::kBool) : array.cpu().contiguous();
  rule->data = static_cast<const uint8_t*>(rule->keep.const_data_ptr());
  rule->batch = array.size(0);
  rule->heads = array.size(1);
  rule->rows = array.size(2);
  rule->columns = array.size(3);
  rule->size = size;
  return rule;
}

Rule combined_rule(Rule a, Rule b, bool both) {
  const auto common = [](const char* what, int64_t x, int64_t y) {
    TORCH_CHECK(x == y || x == 1 || y == 1, "AttentionMask: cannot combine masks for ", x, " and ",
                y, ' ', what);
    return x == 1 ? y : x;
  };
  auto rule = std::make_shared<Combined>();
  rule->batch = common("samples", a->batch, b->batch);
  rule->heads = common("heads", a->heads, b->heads);
  rule->a = std::move(a);
  rule->b = std::move(b);
  rule->both = both;
  return rule;
}

}  // namespace hearth::detail
