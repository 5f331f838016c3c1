"""What is counted. Each measure's value is its heading in the report."""

from enum import Enum


class Measure(Enum):
    REGISTERS = "Registers"
    SPILLED_BYTES = "Spilled bytes"
    STORE_BYTES = "Bytes per store"
    INSTRUCTIONS = "Instructions in a trip"
    INNER_LOOPS = "Inner loops"
    MATRIX = "MMAs"
    PER_MATRIX = "Instructions per MMA"
    MATRIX_PER_BARRIER = "MMAs per barrier"
    LDMATRIX_BYTES = "ldmatrix bytes per MMA"
    SHARED_READS = "Shared reads per MMA"
    SHUFFLES = "Shuffles"
    BLOCKING_LOADS = "Loads that block"
    PER_FOUR_EDGES = "Instructions per 4 edges"

    THREADS = "Threads"
    SHARED_BYTES = "Shared bytes"
    READ_CYCLES = "Cycles per shared read"
    WRITE_CYCLES = "Cycles per shared write"
    LOAD_SHARE = "Sector use of loads, %"
    STORE_SHARE = "Sector use of stores, %"
    SEEN = "Bytes seen, %"
    PASSES = "Passes"


Figures = dict[Measure, float]

# By architecture, and then by the name of a kernel, a call or a call's tensor.
Results = dict[str, dict[str, Figures]]
