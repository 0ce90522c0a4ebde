"""How a user's tokens become a network's own ids, and which of its logits answer to them."""

import copy
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

from torch import Tensor, nn

from probekit.errors import ProbekitError, notify, require_int
from probekit.processes.process import Process


def vocabulary_sizes(process: Process | int, builder: str) -> tuple[int, int]:
    """Return the numbers of ids and of logits in a new model, for the function named `builder`."""
    if isinstance(process, Process):
        return process.n_symbols, process.n_outputs
    if not isinstance(process, Integral):
        raise ProbekitError(
            f"{builder} takes a process first, or the size of a vocabulary: {builder}(pk.mess3()) "
            f"or {builder}(9)."
        )
    size = require_int("The size of the vocabulary", process, 2)
    return size, size


class HasVocabulary:
    """The part of a `Model` that maps tokens to the network's ids.

    Attributes:
        bos: The id put before every sequence, if any.
        symbols: The network's id for each token, if they differ. Users give it as `token_ids`.
        assumptions: Each choice that was made for the user, and how to make it otherwise.
    """

    name: str
    bos: int | None = None
    symbols: tuple[int, ...] | None = None
    assumptions: tuple[str, ...] = ()
    bos_note: str | None = None  # the one of the assumptions that does not apply to texts

    # In the network's own terms, before any BOS or symbols.
    max_positions: int | None = None  # None is unlimited or unknown
    n_embeddings: int | None = None  # None is unknown
    n_logits: int | None = None  # None if it predicts nothing

    spare_vocabulary: bool = False  # ids beyond the process's are expected, so they only warn
    _symbols_guessed = False  # taken to be every id but the BOS, until a process says how many
    _logits_are_labels = False  # a group's elements, which are not mapped as tokens are

    @property
    def context(self) -> int | None:
        """The most tokens that it can read, or None if there is no limit."""
        return None if self.max_positions is None else self.max_positions - self._offset

    @property
    def n_tokens(self) -> int | None:
        """How many different tokens it can be given, where that is known."""
        return self.n_embeddings if self.symbols is None else len(self.symbols)

    @property
    def n_outputs(self) -> int | None:
        """How many logits it gives at a position, or None if it gives none."""
        kept = self._output_ids()
        return self.n_logits if kept is None else len(kept)

    def check_length(self, length: int) -> None:
        """Raise if sequences of this length are past the context."""
        if self.context is not None and require_int("length", length) > self.context:
            after = " after its BOS token" if self._offset else ""
            raise ProbekitError(
                f"Length {length} is past the model's context of {self.context} tokens{after}. "
                f"Use a length of at most {self.context}, or a model with a longer context."
            )

    def assume(self, sentence: str) -> None:
        """Record a choice made for the user, unless it is recorded already."""
        if sentence not in self.assumptions:
            self.assumptions += (sentence,)

    def assumptions_for(self, texts: bool) -> list[str]:
        """Return the choices that bear on reading texts, or else on reading ids."""
        return [note for note in self.assumptions if not (texts and note == self.bos_note)]

    def announce_assumptions(self) -> None:
        """Warn of the choices. One that texts do not need waits for a result that reads ids."""
        if notes := self.assumptions_for(texts=self.symbols is None):
            notify(" ".join(notes))

    def load_tokenizer(self) -> Any:
        """Return the Hugging Face tokenizer that belongs to the network."""
        raise ProbekitError(f"{self.name} has no tokenizer, so give token ids in place of text.")

    def token_id(self, token: int | str) -> int:
        """Return the network's id for an entry of `token_ids` or for `bos`."""
        if not isinstance(token, str):
            return token
        tokenizer = self.load_tokenizer()
        ids = tokenizer.encode(token, add_special_tokens=False)
        if len(ids) != 1:
            pieces = [tokenizer.decode([id_]) for id_ in ids[:10]]
            raise ProbekitError(
                f"{token!r} is {len(ids)} tokens for {self.name}, {pieces}, and must be exactly "
                "one. Choose another string, such as ' A' with its space, or give an id."
            )
        if ids[0] == tokenizer.unk_token_id and token != tokenizer.unk_token:
            raise ProbekitError(f"{token!r} is not in {self.name}'s vocabulary. Choose another.")
        return ids[0]

    def translated(self, bos: int | None = None, symbols: Sequence[int] | None = None) -> Self:
        """Return the same network, reading tokens as the ids in `symbols`, after `bos`."""
        view = copy.copy(self)
        top = None if self.n_embeddings is None else self.n_embeddings - 1
        if bos is not None:
            view.bos = require_int("bos", bos, 0, top)
        if symbols is not None:
            view.symbols = tuple(require_int("Each of token_ids", id_, 0, top) for id_ in symbols)
            view._symbols_guessed = False
            if len(set(view.symbols)) < len(view.symbols) or view.bos in view.symbols:
                raise ProbekitError("The ids in token_ids and bos must all differ from each other.")
        elif bos is not None and view.symbols is not None and not view._symbols_guessed:
            return view.translated(symbols=view.symbols)
        elif bos is not None and self.n_embeddings is not None:
            view.symbols = tuple(id_ for id_ in range(self.n_embeddings) if id_ != bos)
            view._symbols_guessed = True
        return view

    def _with_symbols_of(self, process: Process) -> Self:
        """Return this model with its vocabulary matched to the process's, or say why it is not."""
        wanted = process.n_symbols
        size = self.n_tokens or (self.n_logits if process.predicts == "next_token" else None)
        may_spare = self._symbols_guessed or (self.spare_vocabulary and self.symbols is None)
        first_ids = [id_ for id_ in range(wanted + 1) if id_ != self.bos][:wanted]
        model = copy.copy(self)
        if size is not None and size > wanted and may_spare:
            model = self.translated(symbols=first_ids)
            model.assume(
                f"The model has more ids than {process.name} has symbols, so the symbols were "
                f"taken to be the first {wanted}. Pass token_ids= if they are others"
                + (", and bos= if an id starts each sequence." if self.bos is None else ".")
            )
        elif size is not None and size != wanted:
            cure = "Check the process."
            if size > wanted and self.symbols is None:
                cure = (
                    f"Check the process; or pass bos= if one id starts each sequence (often "
                    f"{wanted}), or token_ids= to say which ids are the process's."
                )
            raise ProbekitError(
                f"The model's vocabulary has {size} symbols, but {process.name} has {wanted}. "
                f"{cure}"
            )
        elif self.symbols is None and self.bos is not None and self.bos < wanted:
            model = self.translated(symbols=first_ids)
        model._logits_are_labels = process.predicts == "state"
        if model.n_outputs not in (None, process.n_outputs):
            raise ProbekitError(
                f"The model has {model.n_outputs} outputs, but a model of {process.name} needs "
                f"{process.n_outputs}. Check the process, or pass token_ids=."
            )
        return model

    @property
    def _offset(self) -> int:
        """How many ids come before the first token."""
        return int(self.bos is not None)

    def _ids(self, tokens: Tensor) -> Tensor:
        """Return the network's own ids for tokens [n, L], with any BOS in front."""
        ids = tokens if self.symbols is None else tokens.new_tensor(self.symbols)[tokens]
        return ids if self.bos is None else nn.functional.pad(ids, (1, 0), value=self.bos)

    def _output_ids(self) -> list[int] | None:
        """Return which logits are the symbols', or None if all are.

        A head may leave out ids that are only ever inputs, and then has one logit for each symbol.
        """
        if self.symbols is None or self._logits_are_labels:
            return None
        return list(self.symbols) if max(self.symbols) < (self.n_logits or 0) else None
