// The C++ half of "sim", a PyTorch device for tests. torch_sim.py says how the device behaves.
//
// A device tensor's address points at nothing. Its bytes are in a separate host mapping that only this file can find.
// A "host alias" is a CPU tensor over that mapping. Each op runs PyTorch's CPU kernel on host aliases of its arguments.

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IValue;
using c10::Stream;
using Clock = std::chrono::steady_clock;
using Lock = std::lock_guard<std::recursive_mutex>;

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDeviceCount = 2;
constexpr size_t kBlockUnit = 512;                // CUDA's allocator rounds sizes to this
constexpr size_t kLargestCachedBlock = 16 << 20;  // larger blocks go back to the operating system
constexpr size_t kHandleSpacing = 64;             // on MPS, addresses are those of small objects that describe buffers
constexpr int kIllegalAddressCode = 700;          // CUDA's
constexpr uintptr_t kFirstAddress = 1ull << 54;   // no process has memory here

struct Block {
  char* bytes;
  size_t size;
};

struct PendingCopy {
  Tensor target;
  Tensor values;
};

// A fault is silent until the host next waits for the device. From then on, kernels fail too.
enum class Fault { none, unreported, reported };

struct State {
  std::recursive_mutex mutex;
  std::map<uintptr_t, Block> blocks;  // by device address
  std::map<size_t, std::vector<char*>> cached_bytes;  // by size; they keep their old values
  uintptr_t next_address = kFirstAddress;
  std::vector<PendingCopy> pending_copies;
  Clock::time_point busy_until;
  Fault fault = Fault::none;
  bool is_like_mps = false;
};

State& state = *new State;  // never destroyed, since tensors may be freed while the process exits
thread_local DeviceIndex current_index = 0;

Device with_index(std::optional<Device> device) {
  const DeviceIndex index = device && device->has_index() ? device->index() : current_index;
  TORCH_CHECK(index < kDeviceCount, "sim error: invalid device ordinal");
  return Device(kSim, index);
}

// Memory

void free_block(void* address) {
  Lock lock(state.mutex);
  const Block block = state.blocks.extract(reinterpret_cast<uintptr_t>(address)).mapped();
  if (block.size > kLargestCachedBlock) {
    munmap(block.bytes, block.size);
  } else {
    state.cached_bytes[block.size].push_back(block.bytes);
  }
}

char* cached_or_new_bytes(size_t size) {
  auto& cached = state.cached_bytes[size];
  if (!cached.empty()) {
    char* bytes = cached.back();
    cached.pop_back();
    return bytes;
  }
  void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, bytes != MAP_FAILED, "sim is out of memory");
  return static_cast<char*>(bytes);
}

char* bytes_at(const void* address) {
  if (!address) return nullptr;
  Lock lock(state.mutex);
  const auto number = reinterpret_cast<uintptr_t>(address);
  const auto& [start, block] = *std::prev(state.blocks.upper_bound(number));
  return block.bytes + (number - start);
}

struct SimAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    const Device device(kSim, current_index);
    if (size == 0) return {nullptr, device};
    size = (size + kBlockUnit - 1) / kBlockUnit * kBlockUnit;
    Lock lock(state.mutex);
    void* address = reinterpret_cast<void*>(state.next_address);
    state.blocks[state.next_address] = {cached_or_new_bytes(size), size};
    state.next_address += state.is_like_mps ? kHandleSpacing : size;
    return {address, address, free_block, device};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(bytes_at(target), bytes_at(source), size);
  }
} allocator;

void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr resized = allocator.allocate(size);
  if (const size_t kept = std::min(size, storage.nbytes())) allocator.copy_data(resized.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(size);
}

// Waiting for the device

void raise_fault() {
  state.fault = Fault::reported;
  const char* message = "sim error: an illegal memory access was encountered";
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, kIllegalAddressCode, message);
}

void synchronize() {
  Lock lock(state.mutex);
  std::this_thread::sleep_until(state.busy_until);
  if (state.fault != Fault::none) raise_fault();
  c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  for (const auto& copy : std::exchange(state.pending_copies, {})) copy.target.copy_(copy.values);
}

// Moving between device tensors and host aliases

// Returns a tensor over `storage`, on that storage's device, with the dtype, layout and flags of `model`.
Tensor view_like(const Tensor& model, c10::Storage storage) {
  const auto key = storage.device_type() == kSim ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU;
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  view._set_conj(model.is_conj());
  view._set_neg(model.is_neg());
  return view;
}

Tensor host_alias(const Tensor& tensor) {
  if (!tensor.is_privateuseone()) return tensor;
  const auto& storage = tensor.storage();
  c10::DataPtr bytes(bytes_at(storage.data()), Device(at::kCPU));
  return view_like(tensor, {{}, storage.nbytes(), std::move(bytes), c10::GetCPUAllocator(), /*resizable=*/true});
}

void check_dtype(c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(!state.is_like_mps || dtype != at::kDouble, "sim doesn't support float64. Use float32.");
}

Tensor copy_to_device(const Tensor& tensor, Device device) {
  check_dtype(tensor.scalar_type());
  c10::DeviceGuard guard(device);
  const size_t size = tensor.storage().nbytes();
  c10::Storage storage({}, size, &allocator, /*resizable=*/true);
  if (size) std::memcpy(bytes_at(storage.data()), tensor.storage().data(), size);
  return view_like(tensor, std::move(storage));
}

// Returns the value with `convert` applied to each tensor in it.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(convert(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto items = value.toList().copy();
  for (size_t i = 0; i < items.size(); i++) items.set(i, map_tensors(items.get(i), convert));
  return items;
}

// One op's call: the host aliases of its arguments, and the device on which its results belong.
class HostCall {
 public:
  IValue to_host(const IValue& argument, bool may_be_on_host) {
    if (argument.isDevice() && argument.toDevice().type() == kSim) {
      device_ = with_index(argument.toDevice());
      return Device(at::kCPU);
    }
    return map_tensors(argument, [&](const Tensor& tensor) { return tensor_to_host(tensor, may_be_on_host); });
  }

  // Gives each argument the size and layout that the kernel gave its alias, as kernels do to `out=`.
  void apply_resizes() const {
    for (const auto& [tensor, alias] : aliases_) {
      if (alias.storage().data() != bytes_at(tensor.storage().data())) {
        resize_storage(tensor.storage(), alias.storage().nbytes());
        std::memcpy(bytes_at(tensor.storage().data()), alias.storage().data(), alias.storage().nbytes());
      }
      if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides()) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
      }
    }
  }

  Tensor to_device(const Tensor& result) const {
    for (const auto& [tensor, alias] : aliases_) {
      if (result.is_same(alias)) return tensor;
      if (result.is_alias_of(alias)) return view_like(result, tensor.storage());
    }
    return copy_to_device(result, with_index(device_));
  }

 private:
  Tensor tensor_to_host(const Tensor& tensor, bool may_be_on_host) {
    if (tensor.is_cpu() && (may_be_on_host || tensor.dim() == 0)) return tensor;
    TORCH_CHECK(
        tensor.is_privateuseone() && tensor.device() == device_.value_or(tensor.device()),
        "Expected all tensors to be on the same device, but one is on ", tensor.device());
    device_ = tensor.device();
    for (const auto& [known, alias] : aliases_) {
      if (known.is_same(tensor)) return alias;
    }
    return aliases_.emplace_back(tensor, host_alias(tensor)).second;
  }

  std::vector<std::pair<Tensor, Tensor>> aliases_;
  std::optional<Device> device_;
};

// Kernels

bool is_for_cpu_only(std::string_view op) {
  return op.find("for_cpu") != op.npos || op.find("mkldnn") != op.npos;
}

bool is_view(const c10::FunctionSchema& schema) {
  return !schema.is_mutable() && schema.hasAnyAliasInfo();
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  TORCH_CHECK_NOT_IMPLEMENTED(
      !is_for_cpu_only(schema.name()) && op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
      "Could not run '", schema.name(), "' with arguments from the 'sim' backend.");
  if (state.fault == Fault::reported && !is_view(schema)) raise_fault();

  HostCall call;
  auto argument = stack->end() - schema.arguments().size();
  for (const auto& parameter : schema.arguments()) {
    const bool is_index_list = parameter.name() == "indices" && argument->isList();  // as on CUDA
    *argument = call.to_host(*argument, is_index_list);
    argument++;
  }
  c10::impl::ExcludeDispatchKeyGuard only_the_kernel(c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  call.apply_resizes();

  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); result++) {
    if (!result->isTensor() && !result->isList()) synchronize();  // a number, which the host has to wait for
    *result = map_tensors(*result, [&](const Tensor& tensor) { return call.to_device(tensor); });
  }
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  Lock lock(state.mutex);
  if (state.fault == Fault::reported) raise_fault();
  if (target.is_cpu() && non_blocking) {
    state.pending_copies.push_back({view_like(target, target.storage()), host_alias(source).clone()});
    return target;
  }
  if (!non_blocking && (target.is_cpu() || source.is_cpu())) synchronize();
  host_alias(target).copy_(host_alias(source));
  return target;
}

Tensor empty(
    c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
    std::optional<Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  check_dtype(c10::dtype_or_default(dtype));
  c10::DeviceGuard guard(with_index(device));
  const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_generic(sizes, &allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
    std::optional<Device> device, std::optional<bool>) {
  check_dtype(c10::dtype_or_default(dtype));
  c10::DeviceGuard guard(with_index(device));
  const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, c10::dtype_or_default(dtype));
}

Tensor& set_view(
    Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  if (strides.empty()) {
    impl->set_sizes_contiguous(sizes);
  } else {
    impl->set_sizes_and_strides(sizes, strides);
  }
  const size_t needed = at::detail::computeStorageNbytes(sizes, tensor.strides(), tensor.itemsize(), offset);
  if (needed > storage.nbytes()) resize_storage(storage, needed);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage) {
  return set_view(tensor, storage, 0, {static_cast<int64_t>(storage.nbytes() / tensor.itemsize())}, {});
}

Tensor& set_tensor(Tensor& tensor, const Tensor& source) {
  return set_view(tensor, source.storage(), source.storage_offset(), source.sizes().vec(), source.strides().vec());
}

// What PyTorch asks of every device. Each device has one stream, and an event is the time at which that reaches it.

struct SimGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return Device(kSim, current_index); }
  void setDevice(Device device) const override { current_index = with_index(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = device.index(); }
  Device exchangeDevice(Device device) const override {
    return Device(kSim, std::exchange(current_index, with_index(device).index()));
  }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, with_index(device)); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return Clock::now() >= state.busy_until; }
  void synchronizeStream(const Stream&) const override { synchronize(); }
  void synchronizeDevice(DeviceIndex) const override { synchronize(); }

  static Clock::time_point& time_of(void* event) { return *static_cast<Clock::time_point*>(event); }
  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Clock::time_point;
    time_of(*event) = std::max(Clock::now(), state.busy_until);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock::time_point*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override { return !event || Clock::now() >= time_of(event); }
  void synchronizeEvent(void*) const override { synchronize(); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(time_of(end) - time_of(start)).count();
  }
};

struct SimHooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, SimGuard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kSim, &allocator);
  at::RegisterPrivateUse1HooksInterface(new SimHooks);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Tensor", set_tensor);
  // PyTorch has generic kernels for these, which come before a fallback. They only raise, or use other formulas.
  for (const char* op : {"convolution", "convolution_backward", "native_group_norm"}) {
    library.impl(op, torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
}

}  // namespace

// The controls that torch_sim.py calls. They are not ops, so that no hook records them.
extern "C" {

void* sim_bytes_at(void* address) { return bytes_at(address); }

void sim_fault() { state.fault = Fault::unreported; }

void sim_stay_busy(double seconds) {
  const auto duration = std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  state.busy_until = std::max(Clock::now(), state.busy_until) + duration;
}

void sim_imitate_mps() { state.is_like_mps = true; }

void sim_reset() {
  Lock lock(state.mutex);
  state.pending_copies.clear();
  state.busy_until = {};
  state.fault = Fault::none;
  state.is_like_mps = false;
  state.next_address += kBlockUnit - state.next_address % kBlockUnit;
  current_index = 0;
}
}
