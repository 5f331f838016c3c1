// Two cards, as NVML and ROCm SMI show them. The second is at 0001:c1:02.0 and is 37% busy.
#include <cstdint>
#include <string_view>

namespace {
int second_card = 0;
}

extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* address, void** card) {
  *card = &second_card;
  return std::string_view(address) == "0001:c1:02.0" ? 0 : 6;
}

int nvmlDeviceGetUtilizationRates(void* card, unsigned* gpu_and_memory) {
  gpu_and_memory[0] = 37;
  gpu_and_memory[1] = 99;
  return card == &second_card ? 0 : 2;
}

int rsmi_init(uint64_t /*flags*/) { return 0; }

int rsmi_num_monitor_devices(uint32_t* count) {
  *count = 2;
  return 0;
}

int rsmi_dev_pci_id_get(uint32_t index, uint64_t* id) {
  *id = index == 0 ? 0x300 : 0x1'1000'c110;
  return 0;
}

int rsmi_dev_busy_percent_get(uint32_t index, uint32_t* percent) {
  *percent = index == 0 ? 0 : 37;
  return 0;
}
}
