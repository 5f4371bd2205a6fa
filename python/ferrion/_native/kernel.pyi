class IrKernel:
    """One traced root loop."""

    def lines(self) -> list[tuple[int, str]]: ...
    def written(self) -> list[int]: ...
    def sites(self) -> list[tuple[int, int, int, int | None]]:
        """The site, least size, greatest size and extent of each tuned block size."""
