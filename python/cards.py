"""Prints the architectures of this machine's GPUs as a CMake list, which is empty without one."""

import torch

cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
if torch.version.hip:
    names = {card.gcnArchName.partition(":")[0] for card in cards}
else:
    names = {f"{card.major}{card.minor}" for card in cards}
print(";".join(sorted(names)))
