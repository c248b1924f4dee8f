"""What each share will use once the claims in force have run their course."""

from shoal.model.config import Amounts
from shoal.scheduler.amounts import Tally, add, plus, tally
from shoal.scheduler.records import Tenancy
from shoal.scheduler.shares import Seat, Share


class Forecast:
    def __init__(self) -> None:
        self.leaving: dict[Tenancy, int] = {}  # with the number of reasons to think so
        self.changes: dict[Share, Tally] = {}

    def use(self, share: Share) -> Amounts:
        change = self.changes.get(share)
        return plus(share.used, change) if change else share.used

    def expect(self, seat: Seat, need: Amounts, sign: int) -> None:
        for share in seat.charged:
            change = self.changes.get(share) or self.changes.setdefault(share, tally())
            add(change, need, sign)
            if not any(change.values()):
                del self.changes[share]

    def mark(self, tenancy: Tenancy) -> None:
        if tenancy not in self.leaving:
            self.expect(tenancy.seat, tenancy.spot.need, -1)
        self.leaving[tenancy] = self.leaving.get(tenancy, 0) + 1

    def unmark(self, tenancy: Tenancy) -> None:
        if self.leaving.get(tenancy, 0) > 1:
            self.leaving[tenancy] -= 1
        else:
            self.forget(tenancy)

    def forget(self, tenancy: Tenancy) -> None:
        if self.leaving.pop(tenancy, 0):
            self.expect(tenancy.seat, tenancy.spot.need, 1)
