"""The CPUs of blocked leases, lent inside their application.

A loan always runs from an older lease to a newer one on the same node, so loans form no cycle. Each CPU is charged to
the one lease at the top of its chain.
"""

from collections.abc import Iterator

from shoal.scheduler.amounts import CPU
from shoal.scheduler.nodes import Node
from shoal.scheduler.records import App, Tenancy


def spare_of(tenancy: Tenancy) -> int:
    if not tenancy.blocked or tenancy.ending:
        return 0
    return tenancy.lease.resources.cpus - sum(tenancy.lent.values())


def spare_on(app: App, node: Node) -> int:
    return sum(map(spare_of, app.lenders[node])) if node in app.lenders else 0


def descendants(tenancy: Tenancy) -> list[Tenancy]:
    """Every lease that runs on CPUs of this one."""
    found = dict.fromkeys(tenancy.lent)
    unvisited = list(found)
    while unvisited:
        new = [child for child in unvisited.pop().lent if child not in found]
        found.update(dict.fromkeys(new))
        unvisited += new
    return list(found)


class Sublets:
    def __init__(self) -> None:
        self.apps: dict[App, None] = {}  # with CPUs to spare
        self.resumed: dict[Tenancy, None] = {}  # may be running while their CPUs are lent

    def update(self, tenancy: Tenancy) -> None:
        """Call after anything that changes its `spare_of`."""
        app, node = tenancy.demand.app, tenancy.spot.node
        if tenancy.blocked and spare_of(tenancy):
            app.lenders.setdefault(node, {})[tenancy] = self.apps[app] = None
        elif tenancy in app.lenders.get(node, ()):
            del app.lenders[node][tenancy]
            if not app.lenders[node]:
                del app.lenders[node]
                if not app.lenders:
                    del self.apps[app]
        if tenancy.lent and not tenancy.blocked:
            self.resumed[tenancy] = None

    def borrow(self, borrower: Tenancy, cpus: int) -> int:
        """Take up to `cpus` from the leases that blocked last, as one of them is likely the caller. Gives the sum."""
        lenders = borrower.demand.app.lenders.get(borrower.spot.node, {})
        missing = cpus
        for lender in [*reversed(lenders)]:
            if missing and lender.lease.id < borrower.lease.id:
                amount = min(missing, spare_of(lender))
                self.lend(lender, borrower, amount)
                missing -= amount
        return cpus - missing

    def lend(self, lender: Tenancy, borrower: Tenancy, change: int) -> None:
        if total := lender.lent.get(borrower, 0) + change:
            lender.lent[borrower] = borrower.loans[lender] = total
        elif borrower in lender.lent:
            del lender.lent[borrower], borrower.loans[lender]
        self.update(lender)

    def end(self, tenancy: Tenancy) -> list[tuple[Tenancy, int]]:
        """Take a lease out of its chains. Gives the CPUs that its borrowers must be charged from now on."""
        tenancy.blocked = False
        charged = tenancy.spot.need.get(CPU, 0)
        heirs = []
        for borrower, amount in list(tenancy.lent.items()):
            self.lend(tenancy, borrower, -amount)
            if inherited := min(amount, charged):
                heirs.append((borrower, inherited))
                charged -= inherited
                amount -= inherited
            for lender, loan in list(tenancy.loans.items()):
                passed = min(amount, loan)
                self.lend(lender, tenancy, -passed)
                self.lend(lender, borrower, passed)
                amount -= passed
        for lender, loan in list(tenancy.loans.items()):
            self.lend(lender, tenancy, -loan)
        self.update(tenancy)
        self.resumed.pop(tenancy, None)
        return heirs

    def surplus(self) -> Iterator[Tenancy]:
        """Move the loans of resumed leases to blocked ones, and give the leases that must yield where that fails."""
        while self.resumed:
            lender = next(iter(self.resumed))
            for borrower, amount in list(() if lender.blocked else lender.lent.items()):
                moved = self.borrow(borrower, amount)
                self.lend(lender, borrower, -moved)
                if moved < amount and (borrower.yields or lender.yields):
                    # An actor cannot yield, so its lender does, and leaves the CPUs to it.
                    yield borrower if borrower.yields else lender
            del self.resumed[lender]
