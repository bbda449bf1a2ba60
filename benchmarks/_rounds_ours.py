"""A question that only echoes, and a hospital's node that knows it."""

import sys

from mmsub._util.arrays import Arrays, Shapes
from mmsub.federation.question import Attached, Question, Scope
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.jobs.train import Train
from mmsub.study import Study
from mmsub_client.hospital import Hospital


class Echo(Question):
    reads_patients = False

    values: Attached

    def scopes(self) -> list[Scope]:
        return [Scope((), None)]

    def check(self, terms: Terms) -> None:
        """Any size will do."""

    def shapes(self, study: Study) -> Shapes:
        return {"x": self.values["x"].shape}

    def halved(self) -> int:
        """As a network's weights travel."""
        return len(self.values["x"])

    def answer(self, site: Site) -> Arrays:
        return {"x": self.values["x"] + 1}


if __name__ == "__main__":
    Train.questions = lambda self, study: (Echo,)  # type: ignore[method-assign]
    Hospital(sys.argv[1]).run()
