"""A corpus's pairs as the model is trained on them: with stand-ins for their codes, and their terms marked."""

import zlib

from tfmp.config import Corpus, DataConfig
from tfmp.data.codes import Codes
from tfmp.data.glossary import MARK, marked, read_glossary
from tfmp.data.readers.inline_codes import FORMATTING_TAG
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError

# Few marked pairs teach the marks. With most pairs marked, t5-small scored lower on lines without terms.
_MOST_MARKED_SHARE, _FEW_PAIRS = 1 / 6, 200


class Examples:
    """Nothing is drawn at random, so the same corpus always gives the same rows."""

    def __init__(self, corpus: Corpus, data: DataConfig, tokenizers: Tokenizers) -> None:
        self._pairs = self.marked_pairs = 0
        self._codes, self._glossary = Codes(data, tokenizers), None
        if data.glossary:
            self._glossary = read_glossary(data.glossary, corpus.languages(data), bool(corpus.reverse))
            if tokenizers.source.unknown_id in tokenizers.source.encode([MARK])[0]:
                raise InputError(
                    f"`data.glossary` marks terms with {MARK}, which the source's tokenizer lacks. Add it to "
                    "`data.special_tokens`, or remove the key: `translate --glossary` also works without it."
                )

    def of(self, pair: tuple[str, str]) -> tuple[str, str]:
        chance = zlib.crc32(pair[0].encode())
        # An export sees codes as they are, and a line that has no glossary its terms unmarked. So both are taught too.
        source, target = self._codes.mask_pair(*pair, or_not=chance % 2 == 0 and not FORMATTING_TAG.search(pair[0]))
        self._pairs += 1
        if self._glossary and chance // 2 % 4 and self.marked_pairs < _FEW_PAIRS + _MOST_MARKED_SHARE * self._pairs:
            terms = []
            for term in self._glossary.find(source):
                for translation in term.translations:
                    if self._glossary.form_in(target, own := term._replace(translations=(translation,))):
                        terms.append(own)
                        break
            self.marked_pairs += bool(terms)
            source = marked(source, terms)
        return source, target
