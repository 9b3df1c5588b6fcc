"""Between a component's parameters and what users see: attributes, settings and saved state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from daskgmm._types import FloatArray


def unsupported(component: Any, feature: str) -> ValueError:
    return ValueError(f"A mixture of {component.name} components has no {feature}.")


class Codec:
    """Each method takes the component first. A component needs its own only for an estimator."""

    def to_attributes(self, component: Any, parameters: Any) -> dict[str, Any]:
        """The parameters as an estimator's public attributes."""
        raise unsupported(component, "attributes")

    def from_attributes(self, component: Any, attributes: Mapping[str, Any], k: int) -> Any:
        """The inverse of `to_attributes`. A user may have set them by hand, so it checks them."""
        raise unsupported(component, "attributes")

    def settings(self, component: Any) -> dict[str, Any]:
        """The parameters of `GaussianMixture` that ask for this component, without any "auto"."""
        return {}

    def to_sklearn(self, component: Any, parameters: Any) -> tuple[str, dict[str, Any]]:
        """The `covariance_type` and the attributes of the same clusters in scikit-learn."""
        raise unsupported(component, "equivalent in scikit-learn")

    def from_precisions(self, component: Any, means: FloatArray, precisions_init: Any) -> Any:
        """The parameters that a user's `means_init` and `precisions_init` describe."""
        raise unsupported(component, "precisions_init: leave it out, and start from means_init")

    def to_state(self, component: Any, statistics: Any) -> FloatArray:
        """What `partial_fit` must keep of the statistics, since the prior blurs the parameters."""
        raise unsupported(component, "partial_fit")

    def from_state(self, component: Any, parameters: Any, sizes: FloatArray, state: Any) -> Any:
        """The statistics again, from the result of `to_state`."""
        raise unsupported(component, "partial_fit")

    def checksum(self, parameters: Any, so_far: int) -> int:
        """A running CRC. It changes when a kept state no longer belongs to the parameters."""
        return so_far
