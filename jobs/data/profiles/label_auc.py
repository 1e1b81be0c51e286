"""How well one column alone predicts the label: the AUC of a target encoding, on rows that did not fit it."""

import numpy as np

from evenkeel.jobs.data.profiles.numbers import sample_positions
from evenkeel.monitor.common.arrays import Array

_ROWS_A_CLASS, _BINS, _SCORE_LEVELS = 2048, 32, 64


class LabelSample:
    """Some rows of each of two classes, divided into two folds."""

    def __init__(self, is_positive: Array, is_negative: Array, row_hashes: Array) -> None:
        classes = [np.flatnonzero(mask) for mask in (is_negative, is_positive)]
        classes = [rows[sample_positions(len(rows), _ROWS_A_CLASS)] for rows in classes]
        self.rows = np.concatenate(classes)
        sizes = [len(rows) for rows in classes]
        self.minority = min(sizes)
        """The number of sampled rows in the smaller class, on which the AUC's precision depends."""
        self._sizes = np.maximum(sizes, 1)
        # Copies of a row fall into one fold. Otherwise any id would predict the labels of duplicated rows.
        folds = (row_hashes[self.rows] >> np.uint64(20) & np.uint64(1)).astype(np.int64)
        self._groups = 2 * folds + np.repeat([0, 1], sizes)
        self._bin_ranks = np.arange(1, _BINS) * len(self.rows) // _BINS

    def auc_of_numbers(self, values: Array) -> float:
        """The numbers are cut into bins, so the relation need not be monotonic. Missing ones have their own bin."""
        sampled = values[self.rows]
        order = np.argsort(sampled)
        rising, cuts = sampled[order], sampled[order[self._bin_ranks]]
        # A value that fills a bin gets one of its own, by a cut on either side of it.
        starts = [np.searchsorted(rising, cuts, side) for side in ("left", "right")]
        is_start = np.zeros(len(rising) + 1, bool)
        is_start[starts[0]] = is_start[starts[1][starts[1] > starts[0] + 1]] = True
        is_start[np.searchsorted(rising, np.nan)] = True
        return self._auc(np.cumsum(is_start[:-1]), self._groups[order])

    def auc_of_codes(self, codes: Array) -> float:
        sampled = codes[self.rows]
        if sampled.max() > 2 * len(sampled):
            sampled = np.unique(sampled, return_inverse=True)[1]
        return self._auc(sampled, self._groups)

    def auc_of_items(self, codes: Array, offsets: Array) -> float:
        """Return the AUC of the one id whose presence in a list tells most. Each fold chooses it for the other.

        All ids together would predict the label of a sound text almost perfectly, and one id does not.
        """
        starts = offsets[self.rows]
        lengths = offsets[self.rows + 1] - starts
        if not (total := int(lengths.sum())):
            return 0.5
        items = codes[np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(total)]
        rows = np.repeat(np.arange(len(lengths)), lengths)
        groups, width = self._groups[rows], int(items.max()) + 1
        sizes = np.maximum(np.bincount(self._groups, minlength=4), 1).reshape(2, 2)
        rates = (
            np.bincount(groups * width + items, minlength=4 * width).reshape(2, 2, width) / sizes[..., None]
        )
        gains = []
        for fold, differences in enumerate((rates[:, 1] - rates[:, 0])[::-1]):
            best = np.abs(differences).argmax()
            has_it = np.zeros(len(lengths), bool)
            has_it[rows[items == best]] = True
            shares = np.bincount(self._groups[has_it], minlength=4).reshape(2, 2)[fold] / sizes[fold]
            gains.append(np.sign(differences[best]) * (shares[1] - shares[0]))
        return 0.5 + float(np.mean(gains)) / 2

    def _auc(self, codes: Array, groups: Array) -> float:
        width = int(codes.max()) + 1
        counts = np.bincount(groups * width + codes, minlength=4 * width).reshape(2, 2, width)
        # Each fold is ranked by the other fold's rates, with both classes at the same weight and half a row of prior.
        rates = counts[::-1] * (self.minority / self._sizes[:, None]) + 0.25
        levels = (_SCORE_LEVELS * rates[:, 1] / (rates[:, 0] + rates[:, 1])).astype(np.int64).ravel()
        negatives, positives = (
            np.bincount(levels, counts[:, label].ravel(), _SCORE_LEVELS) for label in (0, 1)
        )
        below = np.cumsum(negatives) - negatives / 2
        return float((positives * below).sum() / self._sizes.prod())
