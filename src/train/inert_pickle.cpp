// LibTorch's unpickler knows neither a filled OrderedDict nor most of Python's integers above 32
// bits, and it builds tensors without checking their sizes. So it gets a copy of the pickle in
// which every instruction that names or calls something is replaced by one that builds plain data.
#include "train/inert_pickle.hpp"

#include <torch/csrc/jit/serialization/pickle.h>

#include <cstring>
#include <set>

namespace hearth::detail {
namespace {

class PickleRewriter {
 public:
  explicit PickleRewriter(std::string_view pickle) : rest_(pickle) {}

  std::string run() && {
    TORCH_CHECK(take_if(Op::PROTO), "its pickle names no protocol; save it with the default one");
    const int protocol = take_number<uint8_t>();
    TORCH_CHECK(protocol == kProtocol, "it was saved with pickle_protocol=", protocol,
                "; save it with the default, which is 2");
    put(Op::PROTO, kProtocol);
    while (!take_if(Op::STOP)) rewrite(take_number<Op>());
    put(Op::STOP);
    return std::move(result_);
  }

 private:
  using Op = torch::jit::PickleOpCode;
  static constexpr uint8_t kProtocol = 2;

  std::string_view take(size_t count) {
    TORCH_CHECK(count <= rest_.size(), "its pickle is cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class Number>
  Number take_number() {
    Number number;
    const std::string_view bytes = take(sizeof(number));
    std::memcpy(&number, bytes.data(), bytes.size());
    return number;
  }

  bool take_if(Op op) {
    if (!rest_.starts_with(static_cast<char>(op))) return false;
    take(1);
    return true;
  }

  std::string take_line() {
    std::string line(take(rest_.find('\n')));
    take(1);
    return line;
  }

  template <class... Numbers>
  void put(Numbers... numbers) {
    (result_.append(reinterpret_cast<const char*>(&numbers), sizeof(numbers)), ...);
  }

  void put_string(std::string_view text) {
    put(Op::BINUNICODE, static_cast<uint32_t>(text.size()));
    result_ += text;
  }

  /// Python numbers what it memoises in order. LibTorch would make room for any number.
  uint32_t new_memo(uint32_t number) {
    TORCH_CHECK(number == memos_, "its pickle is damaged: the memo ", number, " is out of order");
    return memos_++;
  }

  void rewrite_global() {
    const std::string module = take_line();
    const std::string name = module + '.' + take_line();
    if (name != "collections.OrderedDict") return put_string(name);
    if (take_if(Op::BINPUT)) {
      ordered_dict_memos_.insert(new_memo(take_number<uint8_t>()));
    } else if (take_if(Op::LONG_BINPUT)) {
      ordered_dict_memos_.insert(new_memo(take_number<uint32_t>()));
    }
    rewrite_ordered_dict();
  }

  /// Python calls the class without arguments, and then sets the items as in a dict.
  void rewrite_ordered_dict() {
    TORCH_CHECK(take_if(Op::EMPTY_TUPLE) && take_if(Op::REDUCE),
                "its pickle holds the class OrderedDict itself; save model.state_dict() alone");
    put(Op::EMPTY_DICT);
  }

  void rewrite_get(uint32_t memo) {
    if (ordered_dict_memos_.contains(memo)) return rewrite_ordered_dict();
    put(Op::LONG_BINGET, memo);
  }

  /// One beyond 64 bits, as in the state of NumPy's generators, becomes None.
  void rewrite_long() {
    const std::string_view bytes = take(take_number<uint8_t>());
    if (bytes.size() > sizeof(int64_t)) return put(Op::NONE);
    int64_t value = !bytes.empty() && static_cast<int8_t>(bytes.back()) < 0 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    put(Op::LONG1, uint8_t{sizeof(value)}, value);
  }

  void rewrite(Op op) {
    switch (op) {
      case Op::GLOBAL: return rewrite_global();
      case Op::REDUCE:
      case Op::NEWOBJ:
      case Op::BUILD: return put(Op::TUPLE2);
      case Op::BINPERSID: return;
      case Op::BINPUT: return put(Op::LONG_BINPUT, new_memo(take_number<uint8_t>()));
      case Op::LONG_BINPUT: return put(Op::LONG_BINPUT, new_memo(take_number<uint32_t>()));
      case Op::BINGET: return rewrite_get(take_number<uint8_t>());
      case Op::LONG_BINGET: return rewrite_get(take_number<uint32_t>());
      case Op::LONG1: return rewrite_long();
      case Op::BINUNICODE: return put_string(take(take_number<uint32_t>()));
      case Op::BININT1: return put(op, take_number<uint8_t>());
      case Op::BININT2: return put(op, take_number<uint16_t>());
      case Op::BININT: return put(op, take_number<uint32_t>());
      case Op::BINFLOAT: return put(op, take_number<uint64_t>());
      case Op::MARK:
      case Op::NONE:
      case Op::NEWTRUE:
      case Op::NEWFALSE:
      case Op::EMPTY_TUPLE:
      case Op::TUPLE:
      case Op::TUPLE1:
      case Op::TUPLE2:
      case Op::TUPLE3:
      case Op::EMPTY_LIST:
      case Op::APPEND:
      case Op::APPENDS:
      case Op::EMPTY_DICT:
      case Op::SETITEM:
      case Op::SETITEMS: return put(op);
      default:
        TORCH_CHECK(false, "its pickle has the opcode ", int{static_cast<uint8_t>(op)},
                    ", which no state dict needs; it is damaged, or holds more than that");
    }
  }

  std::string_view rest_;
  std::string result_;
  uint32_t memos_ = 0;
  std::set<uint32_t> ordered_dict_memos_;
};

}  // namespace

c10::IValue read_inert_pickle(std::string_view pickle) {
  const std::string inert = PickleRewriter(pickle).run();
  try {
    return torch::jit::unpickle(inert.data(), inert.size());
  } catch (const std::exception&) {
    TORCH_CHECK(false, "its pickle is damaged, or holds containers that a state dict does not; ",
                "save dict(model.state_dict())");
  }
}

}  // namespace hearth::detail
