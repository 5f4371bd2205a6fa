from ..exc import NotDeterministic

class IrKernel:
    """One traced root loop."""

    @property
    def nondeterminism(self) -> NotDeterministic | None:
        """Why its results may differ from run to run, if they may."""
    @property
    def checks_collisions(self) -> bool:
        """Whether its stores through loaded indices are checked at run time, so that its results repeat."""
    def whole_text(self) -> str:
        """Its IR, with the composite operations not yet expanded."""
    def has_raw_accesses(self) -> bool: ...
    def lines(self) -> list[tuple[int, str]]: ...
    def size_limits(self) -> list[tuple[int, str]]: ...
    def written(self) -> list[int]: ...
    def sites(self) -> list[tuple[int, int, int, int | None]]:
        """The site, least size, greatest size and extent of each tuned block size."""
