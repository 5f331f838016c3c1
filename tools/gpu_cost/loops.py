"""Finds a kernel's loops, and the trip round each that does all of its work most cheaply."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from tools.gpu_cost.disassembly import Instruction, Kind

Work = Callable[[Instruction], bool]


@dataclass(frozen=True)
class Loop:
    """Blocks are numbered in an order that only the branches back to a loop's head go against."""

    head: int
    latches: frozenset[int]  # These branch back to the head.
    body: frozenset[int]


@dataclass(frozen=True)
class Trip:
    loop: Loop
    code: list[Instruction]
    inner_loops: int  # Each is counted as one turn, so the trip's counts are too low.

    def counts(self) -> Counter[Kind]:
        return Counter(instruction.kind for instruction in self.code)


class FlowGraph:
    def __init__(self, code: list[Instruction]) -> None:
        by_address, following = basic_blocks(code)
        order = reverse_postorder(code[0].address, following)
        number = {address: n for n, address in enumerate(order)}
        self.blocks = [by_address[address] for address in order]
        self.successors = [[number[to] for to in following[address]] for address in order]
        self.predecessors: list[list[int]] = [[] for _ in order]
        for block, successors in enumerate(self.successors):
            for successor in successors:
                self.predecessors[successor].append(block)
        self.loops = [loop for head in range(len(order)) if (loop := self.loop_at(head))]

    def loop_at(self, head: int) -> Loop | None:
        latches = frozenset(block for block in self.predecessors[head] if block >= head)
        body, waiting = {head}, list(latches)
        while waiting:
            block = waiting.pop()
            if block > head and block not in body:
                body.add(block)
                waiting += self.predecessors[block]
        return Loop(head, latches, frozenset(body)) if latches else None

    def amounts(self, loop: Loop, work: Work) -> dict[int, int]:
        return {block: sum(map(work, self.blocks[block])) for block in loop.body}

    def best_trip(self, loop: Loop, work: Work, stores: int = 0) -> Trip | None:
        """The most work, and then the fewest instructions, with at least `stores` global stores.

        Each block is visited once, with its best path for each number of stores so far.
        """
        work_in = self.amounts(loop, work)
        stores_in = self.amounts(loop, lambda instruction: instruction.kind is Kind.GLOBAL_STORE)
        Path = tuple[int, int, tuple[int, ...]]  # work, instructions negated, blocks
        best: dict[int, dict[int, Path]] = defaultdict(dict)
        for block in sorted(loop.body):
            earlier = [best[before] for before in self.predecessors[block] if before < block]
            start: dict[int, Path] = {0: (0, 0, ())}
            for paths in [start] if block == loop.head else earlier:
                for stored, (done, saved, blocks) in paths.items():
                    path = (
                        done + work_in[block],
                        saved - len(self.blocks[block]),
                        (*blocks, block),
                    )
                    stored = min(stored + stores_in[block], stores)
                    best[block][stored] = max(best[block].get(stored, path), path)
        complete = [best[latch][stores] for latch in loop.latches if stores in best[latch]]
        if not complete:
            return None
        blocks = max(complete)[2]
        inner_loops = sum(other.head in blocks[1:] for other in self.loops)
        return Trip(loop, [each for block in blocks for each in self.blocks[block]], inner_loops)

    def hot_trip(self, work: Work, qualifies: Callable[[Trip], bool]) -> Trip | None:
        """The best of the trips that qualify, leaving out loops that enclose another such."""
        trips = [self.best_trip(loop, work) for loop in self.loops]
        found = [trip for trip in trips if trip and qualifies(trip)]
        innermost = [a for a in found if not any(b.loop.body < a.loop.body for b in found)]
        return max(innermost, key=lambda t: (sum(map(work, t.code)), -len(t.code)), default=None)

    def working_edges(self, loop: Loop, work: Work) -> dict[int, list[int]]:
        """The loop's branches, without those that skip some of the work."""
        work_in = self.amounts(loop, work)
        order = sorted(loop.body)
        up_to: dict[int, int] = {}  # The most work from the head through this block.
        for block in order:
            up_to[block] = work_in[block] + most(up_to, self.predecessors[block])
        onward: dict[int, int] = {}  # The most work from this block to the end of a trip.
        for block in reversed(order):
            onward[block] = work_in[block] + most(onward, self.successors[block])
        whole = onward[loop.head]

        def keeps_the_work(block: int, to: int) -> bool:
            if to == loop.head:
                return up_to[block] == whole
            return to in loop.body and (to <= block or up_to[block] + onward[to] == whole)

        return {
            block: [to for to in self.successors[block] if keeps_the_work(block, to)]
            for block in order
        }


def most(known: dict[int, int], blocks: Iterable[int]) -> int:
    return max((known[block] for block in blocks if block in known), default=0)


def basic_blocks(
    code: list[Instruction],
) -> tuple[dict[int, list[Instruction]], dict[int, list[int]]]:
    """Each block, and the blocks that can follow it, by the address of its first instruction."""
    targets = {instruction.jumps_to for instruction in code}
    blocks = [[code[0]]]
    for previous, instruction in pairwise(code):
        ended = previous.jumps_to is not None or not previous.falls_through
        if ended or instruction.address in targets:
            blocks.append([])
        blocks[-1].append(instruction)
    by_address = {block[0].address: block for block in blocks}
    following = {}
    for block, after in zip(blocks, [*list(by_address)[1:], None], strict=True):
        choices = (block[-1].jumps_to, after if block[-1].falls_through else None)
        following[block[0].address] = [to for to in choices if to is not None and to in by_address]
    return by_address, following


def reverse_postorder(entry: int, following: dict[int, list[int]]) -> list[int]:
    finished, seen, stack = [], {entry}, [entry]
    while stack:
        unseen = next((to for to in following[stack[-1]] if to not in seen), None)
        if unseen is None:
            finished.append(stack.pop())
        else:
            seen.add(unseen)
            stack.append(unseen)
    return finished[::-1]
