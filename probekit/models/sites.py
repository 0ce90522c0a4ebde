"""The names of the places in a network where activations are read."""

from collections.abc import Sequence

from probekit.errors import ProbekitError, unknown
from probekit.models.components import components_among, short_names, written_before


class HasSites:
    """The part of a `Model` that lists its sites, and resolves the names that users give.

    Attributes:
        sites: Every activation that can be read.
        default_sites: Those that are read unless others are named: each block's output.
        editable_sites: Those where an edit changes what follows.
        state_sites: The recurrent states, in which an edit carries forward in time.
        final_site: The input of the unembedding, where that is known.
    """

    name: str
    sites: tuple[str, ...]
    default_sites: tuple[str, ...]
    editable_sites: tuple[str, ...] = ()
    state_sites: tuple[str, ...] = ()
    final_site: str | None = None

    # Sentences that an adapter sets where they apply.
    _sites_needed: str | None = None  # why no sites can be read unless the user names them
    _not_found: str | None = None  # which components it has but cannot offer
    _not_a_sum: str | None = None  # why its stream is not the sum of its components

    def site_named(self, name: str) -> str:
        """Return the site that a component's short name stands for, or any other name as it is."""
        if name in self.sites or not isinstance(name, str):
            return name
        return short_names(self.sites).get(name, name)

    def resolve_sites(self, sites: str | Sequence[str] | None) -> tuple[str, ...]:
        """Return the sites that these names stand for, each once. None gives the default ones."""
        if sites is None and self._sites_needed:
            raise ProbekitError(self._sites_needed)
        if sites is None:
            return self.default_sites
        given = [sites] if isinstance(sites, str) else sites
        names = tuple(dict.fromkeys(map(self.site_named, given)))
        if not names:
            raise ProbekitError("sites is empty. Name at least one, or leave it out.")
        for name in names:
            if name not in self.sites:
                raise unknown("site", name, [*self.sites, *short_names(self.sites)])
        return names

    @property
    def components(self) -> dict[str, str]:
        """The site of each part that writes to the stream, by short name, in order of writing."""
        return components_among(self.sites)

    @property
    def missing_components(self) -> str | None:
        """A sentence that names what `components` lacks, or None if it lacks nothing."""
        if self._not_found or self.components:
            return self._not_found
        return f"No embeddings, heads or MLPs that write to a stream were found in {self.name}."

    def components_before(self, site: str) -> dict[str, str]:
        """Return the components whose sum, plus a constant, is the residual stream at `site`."""
        (site,) = self.resolve_sites(site)
        components = self.components
        if self._not_a_sum or not components:
            cause = self._not_a_sum or self.missing_components
            raise ProbekitError(f"{site} cannot be split into components. {cause}")
        before = written_before(components, site)
        if before is None:
            stream = [name for name in self.sites if written_before({}, name) is not None]
            raise ProbekitError(
                f"{site} is not the residual stream, so it is not a sum of components."
                + (f" Choose a site such as {stream[-1]!r}." if stream else "")
            )
        return before
