// Registers devices of the type GPU that hold host memory and run nothing. That is enough for
// TensorFlow to place a graph, split it and construct its kernels, as it would on real GPUs.
#include "tensorflow/core/framework/device.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/public/session_options.h"

namespace tensorflow {

struct HollowGpu : Device {
  HollowGpu(Env* env, const std::string& name)
      : Device(env, BuildDeviceAttributes(name, DEVICE_GPU, Bytes(1 << 30), {}, "hollow")) {}

  Allocator* GetAllocator(AllocatorAttributes) override { return cpu_allocator(); }
  absl::Status Sync() override { return {}; }
  absl::Status MakeTensorFromProto(const TensorProto& constant, AllocatorAttributes,
                                   Tensor* made) override {
    return made->FromProto(constant) ? absl::Status() : absl::InvalidArgumentError("A bad constant");
  }
};

struct HollowGpus : DeviceFactory {
  // Only a process with HOLLOW_GPUS finds any by itself.
  absl::Status ListPhysicalDevices(std::vector<std::string>* found) override {
    const char* count = std::getenv("HOLLOW_GPUS");
    for (int number = 0; count && number < std::atoi(count); ++number)
      found->push_back(absl::StrCat("/physical_device:GPU:", number));
    return {};
  }
  absl::Status CreateDevices(const SessionOptions& session, const std::string& task,
                             std::vector<std::unique_ptr<Device>>* made) override {
    for (const auto& [type, count] : session.config.device_count())
      for (int number = 0; type == DEVICE_GPU && number < count; ++number)
        made->emplace_back(new HollowGpu(session.env, absl::StrCat(task, "/device:GPU:", number)));
    return {};
  }
};

// The priority is above that of the real factory.
REGISTER_LOCAL_DEVICE_FACTORY("GPU", HollowGpus, 1000);

}  // namespace tensorflow
