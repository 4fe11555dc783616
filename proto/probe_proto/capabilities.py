"""What a server says that it can judge, so that the values of other calls need not travel."""

import json
from dataclasses import dataclass

# A call's `unreadable`, if its values were left out for this reason.
NO_REFERENCE = "the server has no reference for it, and no plugin gives one"


@dataclass(frozen=True)
class Capabilities:
    """One server's references and limits. probe.proto describes the fields."""

    references: frozenset[str]
    call_bytes: int
    too_large: str

    def has_reference(self, operator: str) -> bool:
        """Tell whether a PyTorch operator, such as `npu.npu_rms_norm.default`, may be judged."""
        namespace, _, rest = operator.partition(".")
        if namespace in self.references:
            return True
        name = rest.partition(".")[0]
        names = f"{namespace}.{name}", f"{namespace.lower()}.{name}", operator
        return not self.references.isdisjoint(names)

    def to_json(self) -> str:
        return json.dumps([sorted(self.references), self.call_bytes, self.too_large])

    @classmethod
    def from_json(cls, text: str) -> "Capabilities":
        references, call_bytes, too_large = json.loads(text)
        return cls(frozenset(references), call_bytes, too_large)
