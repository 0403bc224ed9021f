#include "device/storage.h"

#include "device/streams.h"

namespace isograd {
namespace {

struct Loan {
  c10::Storage whole;
  std::shared_ptr<Keeper> keeper;
};

void end_loan(void* loan) {
  delete static_cast<Loan*>(loan);
}

c10::DataPtr& pointer_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
}

Loan* loan_of(const c10::Storage& storage) {
  return storage ? pointer_of(storage).cast_context<Loan>(&end_loan) : nullptr;
}

Loan* loan_of(const at::Tensor& tensor) {
  const bool has_storage = tensor.defined() && !is_lazy(tensor.device()) && tensor.has_storage();
  return has_storage ? loan_of(tensor.unsafeGetTensorImpl()->unsafe_storage()) : nullptr;
}

// Older versions of LibTorch can set this private flag but not clear it. The arguments of an
// explicit instantiation are exempt from access checks.
bool& refuses_access(c10::StorageImpl& storage);
template <bool c10::StorageImpl::* Flag>
struct AccessFlag {
  friend bool& refuses_access(c10::StorageImpl& storage) { return storage.*Flag; }
};
template struct AccessFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void lend(const c10::Storage& storage, c10::Storage memory) {
  Loan* loan = loan_of(storage);
  if (loan == nullptr) {
    return;  // A call such as share_memory_ has given it memory of its own.
  }
  void* address = memory ? memory.mutable_data() : nullptr;
  refuses_access(*storage.unsafeGetStorageImpl()) = !memory;
  loan->whole = std::move(memory);
  storage.set_data_ptr_noswap(
      c10::DataPtr(address, pointer_of(storage).release_context(), &end_loan, storage.device()));
}

}  // namespace

c10::Storage part_of(const c10::Storage& whole, void* address, std::size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes,
          c10::DataPtr(address, new Loan{whole}, &end_loan, whole.device())};
}

bool is_part(const c10::Storage& storage) {
  const Loan* loan = loan_of(storage);
  return loan != nullptr && !loan->keeper;
}

c10::Storage whole_of(const c10::Storage& storage) {
  const Loan* loan = loan_of(storage);
  return loan != nullptr ? loan->whole : storage;
}

c10::Storage sealed_storage(std::size_t bytes, c10::Device device, std::shared_ptr<Keeper> keeper,
                            std::string message) {
  c10::Storage storage(
      c10::Storage::use_byte_size_t(), bytes,
      c10::DataPtr(nullptr, new Loan{.keeper = std::move(keeper)}, &end_loan, device));
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      std::move(message));
  return storage;
}

void unseal(const c10::Storage& storage, c10::Storage memory) {
  lend(storage, std::move(memory));
}

void seal(const c10::Storage& storage) {
  lend(storage, {});
}

bool is_sealed(const at::Tensor& tensor) {
  const Loan* loan = loan_of(tensor);
  return loan != nullptr && !loan->whole;
}

Keeper* keeper_of(const at::Tensor& tensor) {
  const Loan* loan = loan_of(tensor);
  return loan != nullptr ? loan->keeper.get() : nullptr;
}

}  // namespace isograd
