// Two cards, as NVML, ROCm SMI and AMD SMI show them. The second is at 0001:c1:02.0, 37% busy.
#include <algorithm>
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

int amdsmi_init(uint64_t flags) { return flags == 2 ? 0 : 1; }

int amdsmi_get_processor_handle_from_bdf(uint64_t address, void** card) {
  *card = address == 0x1'c110 ? &second_card : nullptr;
  return address == 0x300 || address == 0x1'c110 ? 0 : 31;
}

/// The first card cannot tell.
int amdsmi_get_gpu_activity(void* card, uint32_t* engines) {
  std::fill_n(engines, 16, 99);
  engines[0] = card == &second_card ? 37 : 0xffff;
  return 0;
}
}
