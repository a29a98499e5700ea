#include "core/checks.h"

#include <algorithm>
#include <vector>

#include "core/overlap.h"

namespace tilewright {
namespace {

const char* name_of(DType dtype) {
  constexpr std::array kNames = {"float32",     "bfloat16", "float16", "float8_e4m3fn",
                                 "float8_e5m2", "int64",    "int32",   "int16",
                                 "int8",        "uint8",    "bool",    "a dtype that no op takes"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

std::string list_text(std::span<const int64_t> sizes, const char* wildcard) {
  std::string list;
  for (const int64_t size : sizes) {
    list += text(list.empty() ? "" : ", ", size == kAnySize ? wildcard : std::to_string(size));
  }
  return "[" + list + "]";
}

std::span<const int64_t> shape_of(const Tensor& tensor) {
  return std::span(tensor.shape).first(tensor.rank);
}

std::string strides_text(const Tensor& tensor) {
  return "strides " + list_text(std::span(tensor.strides).first(tensor.rank), "-1");
}

std::string device_text(const Device& device) {
  return device.kind == DeviceKind::kCpu ? "cpu" : text("cuda:", device.index);
}

}  // namespace

std::string shape_text(const Tensor& tensor) { return list_text(shape_of(tensor), "-1"); }

template <class Exception>
void Argument::fail(const std::string& expected, const std::string& got) const {
  throw Exception(checks_.message(name_, expected, got));
}

const Argument& Argument::dtype(std::initializer_list<DType> allowed) const {
  if (!tensor_ || std::ranges::find(allowed, tensor_.dtype) != allowed.end()) return *this;
  std::string names;
  for (const DType dtype : allowed) names += text(names.empty() ? "" : " or ", name_of(dtype));
  fail<TypeError>("be " + names, name_of(tensor_.dtype));
}

const Argument& Argument::shape(std::span<const int64_t> sizes) const {
  const auto matches = [](int64_t want, int64_t got) { return want == got || want == kAnySize; };
  if (!tensor_ || std::ranges::equal(sizes, shape_of(tensor_), matches)) return *this;
  const auto whole = [&](std::span<const int64_t> own) {
    std::vector<int64_t> all(own.begin(), own.end());
    if (checks_.whole_ != nullptr) all.insert(all.begin(), checks_.slices_);
    return list_text(all, "any");
  };
  fail<ValueError>("have shape " + whole(sizes), whole(shape_of(tensor_)));
}

const Argument& Argument::shape_with_width(const Tensor& other, int64_t width) const {
  if (!tensor_) return *this;
  auto sizes = other.shape;
  sizes[other.rank - 1] = width;
  return shape(std::span(sizes).first(other.rank));
}

const Argument& Argument::like(const Tensor& other) const {
  return tensor_ ? dtype(other.dtype).shape(shape_of(other)) : *this;
}

const Argument& Argument::min_rank(int rank) const {
  if (!tensor_ || tensor_.rank >= rank) return *this;
  fail<ValueError>(text("have ", rank, " or more dimensions"), "shape " + shape_text(tensor_));
}

const Argument& Argument::dense(int dims) const {
  if (!tensor_) return *this;
  min_rank(dims);
  int64_t stride = 1;
  for (int dim = -1; dim >= -dims; --dim) {
    if (tensor_.size(dim) > 1 && tensor_.stride(dim) != stride && tensor_.numel() > 0) {
      fail<ValueError>(dims == 1 ? "be contiguous in its last dimension"
                                 : text("be contiguous in its last ", dims, " dimensions"),
                       strides_text(tensor_));
    }
    stride *= tensor_.size(dim);
  }
  return *this;
}

std::string Checks::message(const std::string& name, const std::string& expected,
                            const std::string& got) const {
  const auto is_named = [&](const Entry& entry) { return entry.name == prefix_ + name; };
  const bool sliced =
      whole_ != nullptr &&
      std::ranges::any_of(std::span(whole_->entries_).first(whole_->count_), is_named);
  return text(op_, ": `", sliced ? prefix_ : "", name, "` must ", expected, ", got ", got);
}

void Checks::fail(const std::string& name, const std::string& expected,
                  const std::string& got) const {
  throw ValueError(message(name, expected, got));
}

void Checks::below(const char* name, const Tensor& tensor, int64_t limit) const {
  const IntegerGrid values(tensor);
  for (int64_t i = 0; i < values.count(); ++i) {
    if (values[i] >= limit) fail(name, text("be below ", limit), text(values[i], " at index ", i));
  }
}

void Checks::within(const char* name, const Integers& values, int64_t limit) const {
  for (int64_t i = 0; i < values.count(); ++i) {
    if (Range{0, limit}.contains(values[i])) continue;
    fail(name, text("be 0 or more and below ", limit), text(values[i], " at index ", i));
  }
}

void Checks::ascending(const char* name, const Integers& starts, int64_t count) const {
  for (int64_t i = 0; i < starts.count(); ++i) {
    if (starts[i] < (i == 0 ? 0 : starts[i - 1]) || starts[i] > count) {
      fail(name, text("ascend within 0 to ", count), text(starts[i], " at index ", i));
    }
  }
}

Argument Checks::add(const char* name, const Tensor& tensor, bool written, bool required) {
  if (tensor) {
    for (int dim = 0; dim < tensor.rank; ++dim) {
      if (tensor.strides[dim] < 0) fail(name, "have no negative stride", strides_text(tensor));
    }
    if (tensor.data == nullptr && tensor.numel() > 0) fail(name, "have memory", "a null pointer");
    entries_.at(count_++) = {.name = name, .tensor = &tensor, .written = written};
  } else if (required) {
    throw TypeError(message(name, "be a tensor", "none"));
  }
  return {*this, name, tensor};
}

void Checks::check_apart(const Entry& output, const Entry& other,
                         std::initializer_list<InPlace> allowed) const {
  if (!may_overlap(*output.tensor, *other.tensor)) return;
  const bool in_place = std::ranges::any_of(allowed, [&](const InPlace& pair) {
    return &pair.output == output.tensor && &pair.input == other.tensor && !other.written;
  });
  if (in_place && same_view(*output.tensor, *other.tensor)) return;
  fail(output.name,
       text(in_place ? "be exactly `" : "not overlap `", other.name,
            in_place ? "` or not overlap it" : "`"),
       "views of the same memory");
}

Device Checks::finish(std::initializer_list<InPlace> allowed) const {
  const auto entries = std::span(entries_).first(count_);
  const Device& device = entries.front().tensor->device;
  for (const Entry& entry : entries) {
    const Device& own = entry.tensor->device;
    if (own.kind != device.kind || own.index != device.index) {
      fail(entry.name, text("be on ", device_text(device), " like `", entries.front().name, "`"),
           device_text(own));
    }
  }
  for (const Entry& entry : entries) {
    if (!entry.written) continue;
    if (may_overlap_itself(*entry.tensor)) {
      fail(entry.name, "not overlap itself", strides_text(*entry.tensor));
    }
    for (const Entry& other : entries) {
      if (&other != &entry) check_apart(entry, other, allowed);
    }
  }
  return device;
}

}  // namespace tilewright
