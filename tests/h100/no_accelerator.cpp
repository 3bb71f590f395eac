// Preloaded over torch's own versions. Autograd then treats "cuda" as a plain device, and asks no driver for streams.
#include <optional>

namespace c10 {
enum class DeviceType : signed char {};
}

namespace at::accelerator {
std::optional<c10::DeviceType> getAccelerator(bool) { return std::nullopt; }
bool isAccelerator(c10::DeviceType) { return false; }
}
