// The file is a zip archive. Its record data.pkl describes each tensor as a view of a storage, and
// the record data/KEY holds that storage's bytes.
#include "train/torch_save_file.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <caffe2/serialize/inline_container.h>

#include "train/inert_pickle.hpp"
#include "train/safetensors_file.hpp"

namespace hearth::detail {
namespace {

using c10::IValue;

constexpr std::string_view kZipMagic = "PK\x03\x04";
constexpr std::string_view kLegacyMagic = "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46";

bool begins_with(const ByteSource& source, std::string_view magic) {
  std::string start(std::min<uint64_t>(magic.size(), source.size), ' ');
  source.read(0, start.data(), start.size());
  return start == magic;
}

/// The records of a zip archive, through LibTorch's reader.
class ZipRecords {
 public:
  explicit ZipRecords(std::shared_ptr<const ByteSource> file) : file_(std::move(file)) {
    try {
      reader_.emplace(file_->name);
    } catch (const std::exception&) {
      TORCH_CHECK(false, "this zip archive is cut short, damaged, or not from torch.save");
    }
  }

  bool has(const std::string& name) { return reader_->hasRecord(name); }

  std::string read(const std::string& name) {
    check_has(name);
    try {
      const auto [bytes, size] = reader_->getRecord(name);
      return {static_cast<const char*>(bytes.get()), size};
    } catch (const std::exception&) {
      TORCH_CHECK(false, "the record ", in_quotes(name), " is damaged");
    }
  }

  struct Place {
    std::shared_ptr<const ByteSource> source;
    uint64_t offset;
    uint64_t size;
  };

  /// `torch.save` compresses nothing, but a file that was packed again may be compressed.
  const Place& locate(const std::string& name) {
    if (const auto known = places_.find(name); known != places_.end()) return known->second;
    check_has(name);
    constexpr uint64_t kMethodInHeader = 8;
    uint16_t compression = 0;
    file_->read(reader_->getRecordHeaderOffset(name) + kMethodInHeader, &compression,
                sizeof(compression));
    if (compression != 0) {
      const auto unpacked = ByteSource::of_bytes(file_->name, read(name));
      return places_[name] = {unpacked, 0, unpacked->size};
    }
    const Place place{file_, reader_->getRecordOffset(name), reader_->getRecordSize(name)};
    TORCH_CHECK(place.offset <= file_->size && place.size <= file_->size - place.offset,
                "the file is cut short within the record ", in_quotes(name));
    return places_[name] = place;
  }

 private:
  void check_has(const std::string& name) {
    TORCH_CHECK(has(name), "the archive lacks the record ", in_quotes(name));
  }

  std::shared_ptr<const ByteSource> file_;
  std::optional<caffe2::serialize::PyTorchStreamReader> reader_;
  std::map<std::string, Place> places_;
};

/// What `read_inert_pickle` makes of a call.
struct PickledCall {
  std::string function;
  std::vector<IValue> arguments;
};

bool is_pair(const IValue& value) { return value.isTuple() && value.toTupleRef().size() == 2; }

/// Drops the state that Python would set on the object, such as a state dict's `_metadata`.
IValue without_state(const IValue& value) {
  if (!is_pair(value) || value.toTupleRef().elements()[0].isString()) return value;
  return value.toTupleRef().elements()[0];
}

std::optional<PickledCall> as_call(const IValue& value) {
  if (!is_pair(value)) return std::nullopt;
  const auto& parts = value.toTupleRef().elements();
  if (!parts[0].isString() || !parts[1].isTuple()) return std::nullopt;
  return PickledCall{parts[0].toStringRef(), parts[1].toTupleRef().elements().vec()};
}

/// The call that builds the plain tensor within a Parameter, or within a tensor with attributes.
std::optional<PickledCall> as_unwrapped_call(const IValue& value) {
  std::optional<PickledCall> call = as_call(value);
  if (call && call->function.starts_with("torch._utils._rebuild_parameter") &&
      !call->arguments.empty()) {
    call = as_call(call->arguments[0]);
  }
  if (call && call->function == "torch._tensor._rebuild_from_type_v2" &&
      call->arguments.size() > 2 && call->arguments[1].isString() &&
      call->arguments[1].toStringRef() == "torch.Tensor") {
    call = as_call(c10::ivalue::Tuple::create(call->arguments[0], call->arguments[2]));
  }
  return call;
}

bool builds_dense_tensor(const std::optional<PickledCall>& call) {
  return call && (call->function == "torch._utils._rebuild_tensor_v2" ||
                  call->function == "torch._utils._rebuild_tensor_v3");
}

/// From a name such as torch.FloatStorage or torch.float8_e5m2.
std::optional<at::ScalarType> type_named(const std::string& name) {
  for (const auto& [python_name, type] : c10::getStringToDtypeMap()) {
    if (name == "torch." + python_name || name == c10::str("torch.", type, "Storage")) return type;
  }
  return std::nullopt;
}

struct PickledView {
  std::string record;
  at::ScalarType dtype = at::kByte;
  int64_t offset = 0;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  bool conjugate = false;
  bool negative = false;
};

/// The arguments are the storage, offset, sizes, strides, requires_grad and hooks, in version 3 the
/// dtype, and perhaps flags. A storage is ("storage", class, key, device, size).
PickledView read_view(const PickledCall& call, const std::string& label) {
  const auto to_count = [](const IValue& value) {
    TORCH_CHECK(value.toInt() >= 0);
    return value.toInt();
  };
  const auto& arguments = call.arguments;
  const bool names_dtype = call.function.ends_with("v3");
  PickledView view;
  std::string type_name;
  try {
    const auto& storage = arguments.at(0).toTupleRef().elements();
    type_name = (names_dtype ? arguments.at(6) : storage.at(1)).toStringRef();
    view.record = "data/" + storage.at(2).toStringRef();
    view.offset = to_count(arguments.at(1));
    for (const IValue& size : arguments.at(2).toTupleRef().elements())
      view.sizes.push_back(to_count(size));
    for (const IValue& stride : arguments.at(3).toTupleRef().elements())
      view.strides.push_back(to_count(stride));
    TORCH_CHECK(view.sizes.size() == view.strides.size());
    if (arguments.size() > (names_dtype ? 7 : 6)) {
      const auto flags = arguments.back().toGenericDict();
      view.conjugate = flags.contains("conj");
      view.negative = flags.contains("neg");
    }
  } catch (const std::exception&) {
    TORCH_CHECK(false, label, " has no valid storage, offset, sizes and strides");
  }
  const std::optional<at::ScalarType> dtype = type_named(type_name);
  TORCH_CHECK(dtype && !c10::isQIntType(*dtype), label, " has the unsupported type ",
              in_quotes(type_name));
  view.dtype = *dtype;
  return view;
}

/// A tensor without values, of the view's sizes and strides. Throws if it leaves the storage.
at::Tensor checked_layout(const PickledView& view, uint64_t storage_bytes,
                          const std::string& label) {
  try {
    TORCH_CHECK(at::detail::computeStorageNbytes(view.sizes, view.strides,
                                                 c10::elementSize(view.dtype),
                                                 view.offset) <= storage_bytes);
    return at::empty_strided(view.sizes, view.strides, at::device(at::kMeta).dtype(view.dtype));
  } catch (const std::exception&) {  // LibTorch also throws where a product overflows.
    TORCH_CHECK(false, label, " of shape ", at::IntArrayRef(view.sizes), ", strides ",
                at::IntArrayRef(view.strides), " and offset ", view.offset,
                " reaches past its storage of ", storage_bytes, " bytes");
  }
}

/// Throws, saying what to save instead, unless every value is a dense tensor under a name.
void check_state_dict(const IValue& saved) {
  const std::optional<PickledCall> object = as_unwrapped_call(saved);
  TORCH_CHECK(!builds_dense_tensor(object),
              "it holds one tensor without a name; save a dict, such as {\"weight\": tensor}");
  TORCH_CHECK(!object, "it holds a whole pickled ", in_quotes(object->function),
              ", which only its Python code can rebuild; save model.state_dict() instead");
  TORCH_CHECK(saved.isGenericDict(), "it holds no dict; save model.state_dict() instead");
  const auto holds_tensor = [](const auto& entry) {
    return builds_dense_tensor(as_unwrapped_call(entry.value()));
  };
  const auto entries = saved.toGenericDict();
  for (const auto& entry : entries) {
    TORCH_CHECK(entry.key().isString(), "its dict has a key that is not a string");
    const IValue value = without_state(entry.value());
    if (!value.isGenericDict()) continue;
    const auto inner = value.toGenericDict();
    const std::string key = in_quotes(entry.key().toStringRef());
    TORCH_CHECK(std::none_of(inner.begin(), inner.end(), holds_tensor),
                "it is a checkpoint with a state dict under ", key,
                "; save that alone, with torch.save(torch.load(FILE)[", key, "], NEW_FILE)");
  }
  for (const auto& entry : entries) {
    if (holds_tensor(entry)) continue;
    const std::optional<PickledCall> call = as_unwrapped_call(without_state(entry.value()));
    TORCH_CHECK(false, "the entry ", in_quotes(entry.key().toStringRef()), " is not a dense tensor",
                call ? " but comes from " + in_quotes(call->function) : "",
                "; save a dict of dense tensors alone");
  }
}

class StateDictReader {
 public:
  explicit StateDictReader(const std::shared_ptr<const ByteSource>& file) : records_(file) {}

  StoredMap read() {
    TORCH_CHECK(!records_.has("constants.pkl"),
                "this is a TorchScript archive, as torch.jit.save and C++'s torch::save write; "
                "save its state dict with Python's torch.save, or use save_weights");
    TORCH_CHECK(!records_.has("byteorder") || records_.read("byteorder") == "little",
                "it was saved on a big-endian machine; load and save it again in Python");
    const IValue saved = without_state(read_inert_pickle(records_.read("data.pkl")));
    check_state_dict(saved);
    StoredMap tensors;
    for (const auto& entry : saved.toGenericDict()) {
      const std::string& name = entry.key().toStringRef();
      const std::string label = "tensor " + in_quotes(name);
      tensors.emplace(name, open(read_view(*as_unwrapped_call(entry.value()), label), label));
    }
    return tensors;
  }

 private:
  StoredTensor open(const PickledView& view, const std::string& label) {
    const ZipRecords::Place& place = records_.locate(view.record);
    const at::Tensor layout = checked_layout(view, place.size, label);
    const uint64_t width = layout.element_size();
    if (layout.is_contiguous() && !view.conjugate && !view.negative) {
      const uint64_t skipped = layout.numel() == 0 ? 0 : view.offset * width;
      return {place.source, place.offset + skipped, view.dtype, view.sizes,
              place.source->name + ": " + label};
    }
    at::Tensor& storage = storages_[{view.record, view.dtype}];
    if (!storage.defined()) {
      const auto count = static_cast<int64_t>(place.size / width);
      storage = StoredTensor(place.source, place.offset, view.dtype, {count}, label).read();
    }
    at::Tensor tensor = storage.as_strided(view.sizes, view.strides, view.offset);
    if (view.conjugate) tensor = tensor.conj_physical();
    if (view.negative) tensor = tensor.neg();
    return StoredTensor(tensor);
  }

  ZipRecords records_;
  std::map<std::pair<std::string, at::ScalarType>, at::Tensor> storages_;
};

}  // namespace

bool is_torch_save(const ByteSource& source) {
  return begins_with(source, kZipMagic) || begins_with(source, kLegacyMagic);
}

StoredMap open_torch_save(const std::shared_ptr<const ByteSource>& source) {
  TORCH_CHECK(!begins_with(*source, kLegacyMagic), source->name,
              ": this is the legacy format of torch.save, from before PyTorch 1.6; convert it "
              "with torch.save(torch.load(FILE), NEW_FILE)");
  try {
    return StateDictReader(source).read();
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, source->name, ": ", error.what_without_backtrace());
  }
}

}  // namespace hearth::detail
