"""The figures that a kernel's machine code gives."""

from statistics import mean

from tools.gpu_cost.blocking import blocking_loads, is_matrix
from tools.gpu_cost.disassembly import Instruction, Kernel, Kind
from tools.gpu_cost.figures import Figures, Measure
from tools.gpu_cost.loops import FlowGraph, Trip

EDGES_IN_A_TRIP = 4
GRAPH_FAMILIES = ("aggregate::", "gat::", "graph_attention::")


def trip_figures(trip: Trip) -> Figures:
    return {
        Measure.INSTRUCTIONS: len(trip.code),
        Measure.INNER_LOOPS: trip.inner_loops,
        Measure.SHUFFLES: trip.counts()[Kind.SHUFFLE],
    }


def matrix_loop(graph: FlowGraph) -> Figures:
    trip = graph.hot_trip(is_matrix, lambda t: {Kind.MATRIX, Kind.BARRIER} <= t.counts().keys())
    if trip is None:
        return {}
    counts = trip.counts()
    matrix = counts[Kind.MATRIX]
    figures = trip_figures(trip) | {
        Measure.MATRIX: matrix,
        Measure.PER_MATRIX: len(trip.code) / matrix,
        Measure.MATRIX_PER_BARRIER: matrix / counts[Kind.BARRIER],
        Measure.SHARED_READS: counts[Kind.SHARED_READ] / matrix,
        Measure.BLOCKING_LOADS: blocking_loads(graph, trip.loop),
    }
    if ldmatrix_bytes := sum(instruction.ldmatrix_bytes for instruction in trip.code):
        figures[Measure.LDMATRIX_BYTES] = ldmatrix_bytes / matrix
    return figures


def is_gather(instruction: Instruction) -> bool:
    return instruction.kind is Kind.GLOBAL_LOAD and instruction.lane_bytes == 16


def is_edge_work(instruction: Instruction) -> bool:
    return is_gather(instruction) or instruction.kind in (Kind.EXPONENTIAL, Kind.SHUFFLE)


def edge_loop(graph: FlowGraph) -> Figures:
    """The loop that gathers a row for each of four edges, with their exponentials if any."""
    has_softmax = any(i.kind is Kind.EXPONENTIAL for block in graph.blocks for i in block)

    def gathers_edges(trip: Trip) -> bool:
        gathers = sum(map(is_gather, trip.code))
        return gathers >= EDGES_IN_A_TRIP and (Kind.EXPONENTIAL in trip.counts()) == has_softmax

    trip = graph.hot_trip(is_edge_work, gathers_edges)
    if trip is None:
        return {}
    # Backward stores a gradient for each exponential, in a branch that a cheaper trip would skip.
    stores = trip.counts()[Kind.EXPONENTIAL]
    trip = graph.best_trip(trip.loop, is_edge_work, stores) or trip
    return trip_figures(trip) | {Measure.PER_FOUR_EDGES: len(trip.code)}


def arithmetic_loop(graph: FlowGraph) -> Figures:
    trip = graph.hot_trip(
        lambda instruction: instruction.kind is Kind.MULTIPLY_ADD,
        lambda trip: Kind.MULTIPLY_ADD in trip.counts(),
    )
    return trip_figures(trip) if trip else {}


def store_widths(graph: FlowGraph) -> list[int]:
    """Leaves out the loops with matrix instructions, where only a bias's gradient is stored."""
    loops = [loop for loop in graph.loops if any(graph.amounts(loop, is_matrix).values())]
    return [
        instruction.lane_bytes
        for number, block in enumerate(graph.blocks)
        for instruction in block
        if instruction.kind is Kind.GLOBAL_STORE and not any(number in loop.body for loop in loops)
    ]


def measure(kernel: Kernel) -> Figures:
    graph = FlowGraph(kernel.code)
    in_edge_loop = edge_loop(graph) if kernel.name.startswith(GRAPH_FAMILIES) else {}
    usage: Figures = {
        Measure.REGISTERS: kernel.registers,
        Measure.SPILLED_BYTES: kernel.spilled_bytes,
    }
    if widths := store_widths(graph):
        usage[Measure.STORE_BYTES] = mean(widths)
    return usage | (in_edge_loop or matrix_loop(graph) or arithmetic_loop(graph))
