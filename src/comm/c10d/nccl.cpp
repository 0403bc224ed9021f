// The factory of NCCL process groups. It is the only source that needs CUDA's headers, and makes up
// libisograd_cuda.so.

#include <ATen/cuda/CUDAContextLight.h>
#include <dlfcn.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <iomanip>
#include <mutex>
#include <sstream>

#include "comm/c10d/process_group_factory.h"
#include "compat/nccl.h"

namespace isograd {
namespace {

#ifdef ISOGRAD_FIRST_NCCL
/// Forwards to the ranks' shared store while NCCL connects, and is a local store afterwards.
/// LibTorch keeps polling its store, and would fill the log once the rank that serves it has left.
class SetUpStore final : public c10d::HashStore {
 public:
  using Bytes = std::vector<std::uint8_t>;

  explicit SetUpStore(StorePtr shared) : shared_(std::move(shared)) {}

  void detach() {
    const std::scoped_lock lock(mutex_);
    shared_.reset();
  }
  void set(const std::string& key, const Bytes& value) override {
    const StorePtr store = shared();
    store ? store->set(key, value) : HashStore::set(key, value);
  }
  Bytes get(const std::string& key) override {
    const StorePtr store = shared();
    return store ? store->get(key) : HashStore::get(key);
  }
  std::vector<Bytes> multiGet(const std::vector<std::string>& keys) override {
    const StorePtr store = shared();
    return store ? store->multiGet(keys) : HashStore::multiGet(keys);
  }

 private:
  StorePtr shared() {
    const std::scoped_lock lock(mutex_);
    return shared_;
  }

  std::mutex mutex_;
  StorePtr shared_;
};

#endif

class NcclFactory final : public ProcessGroupFactory {
 public:
  NcclFactory() { register_factory(c10::kCUDA, *this); }

  [[nodiscard]] const char* name() const override { return "NCCL"; }

  [[nodiscard]] std::string identify(c10::Device device) const override {
    std::ostringstream uuid;
    int position = 0;
    for (const char byte : at::cuda::getDeviceProperties(device.index())->uuid.bytes) {
      uuid << (position >= 4 && position <= 10 && position % 2 == 0 ? "-" : "") << std::hex
           << std::setw(2) << std::setfill('0') << int{static_cast<unsigned char>(byte)};
      ++position;
    }
    return uuid.str();
  }

  [[nodiscard]] BackendPtr connect(const StorePtr& store, int rank, int size, c10::Device device,
                                   Milliseconds timeout) const override {
    auto options = NcclGroup::Options::create();
    options->timeout = timeout;
#ifdef ISOGRAD_FIRST_NCCL
    const auto set_up = c10::make_intrusive<SetUpStore>(store);
    const auto group = c10::make_intrusive<NcclGroup>(set_up, rank, size, std::move(options));
    group->eagerConnectSingleDevice(device);
    set_up->detach();
#else
    const auto group = c10::make_intrusive<NcclGroup>(store, rank, size, std::move(options));
    group->setBoundDeviceId(device);
    group->eagerConnectSingleDevice(device);
#endif
    return group;
  }

  void allow_queries_during_capture() const override {
    // LibTorch has loaded CUDA's runtime. Linking to it would take a toolkit.
    auto* exchange = reinterpret_cast<decltype(&cudaThreadExchangeStreamCaptureMode)>(
        ::dlsym(RTLD_DEFAULT, "cudaThreadExchangeStreamCaptureMode"));
    if (cudaStreamCaptureMode mode = cudaStreamCaptureModeThreadLocal; exchange != nullptr) {
      exchange(&mode);
    }
  }
};

const NcclFactory kFactory;

}  // namespace
}  // namespace isograd
