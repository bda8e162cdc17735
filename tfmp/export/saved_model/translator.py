"""`tfmp.generate.generator.TextGenerator`, as TensorFlow operations around the very same search."""

import tensorflow as tf

from tfmp.checkpoints.trained import Trained
from tfmp.engines.base import Group, Tensor
from tfmp.export.saved_model.characters import code_points, has
from tfmp.export.saved_model.parts import join_parts, split_line
from tfmp.export.saved_model.tokenizer import GraphTokenizer
from tfmp.generate.batching import slots_within, usual_limit
from tfmp.generate.beams import Requests
from tfmp.generate.generator import search_of
from tfmp.generate.loaded import SEARCH_BUDGET
from tfmp.generate.predictor import Ensemble
from tfmp.generate.search import search_all
from tfmp.generate.sentences import VISIBLE
from tfmp.generate.source_tags import SourceTags, as_pattern
from tfmp.models.model import build_model

_TEXTS = [tf.TensorSpec([None], tf.string, name="text")]
_SENTENCES_A_SEARCH = 256
_LINE_BREAK = r"(\r\n|[\n\r\v\f\x1c-\x1e\x{85}\x{2028}\x{2029}])"  # as in Python's `splitlines`


class ServedTranslator(tf.Module):
    def __init__(self, trained: Trained) -> None:
        super().__init__()
        tokenizers = trained.tokenizers
        remedy = "Set `decoding.{side}_language` in the run's config.yml"
        self._openings = tuple(map(tuple, tokenizers.between(trained.config.languages, remedy).openings))
        self._positions = trained.config.model.position_limit or 2**30
        self._trained = lambda: trained  # hidden from the checkpoint, as is the Keras model
        model = build_model(trained.config.model, tokenizers.vocabulary, "fp32")
        self._model = lambda: model
        self._source = GraphTokenizer(tokenizers.source)
        self._target = self._source if tokenizers.target is tokenizers.source else GraphTokenizer(tokenizers.target)
        self._weights = {name: tf.Variable(value, trainable=False) for name, value in trained.weights.items()}

    @tf.function(input_signature=_TEXTS, autograph=False)
    def translate(self, text: Tensor) -> Group:
        return {"translation": self.translate_with_details(text)["translation"]}

    @tf.function(input_signature=_TEXTS, autograph=False)
    def translate_with_details(self, text: Tensor) -> Group:
        """A graph cannot warn, so this says how many parts a line was translated in, and whether one was cut short."""
        tags, lines = self._without_tags(text)
        parts, gaps = self._parts_of(tags, lines)
        line_of_part, count = parts.value_rowids(), tf.size(text)
        ids = self._encode(tf.gather(tags, line_of_part), parts.flat_values)
        is_real = ids.row_lengths() > 0
        found, is_cut = self._search_twice(tf.ragged.boolean_mask(ids, is_real))
        texts = tf.tensor_scatter_nd_update(tf.fill(tf.shape(is_real), ""), tf.where(is_real), found)
        line_of_part = tf.boolean_mask(line_of_part, is_real)
        searched = tf.math.unsorted_segment_sum(tf.ones_like(line_of_part, tf.int32), line_of_part, count)
        return {
            "translation": tf.where(searched > 0, join_parts(parts.with_flat_values(texts), gaps), ""),
            "parts": searched,
            "is_cut": tf.math.unsorted_segment_sum(tf.cast(is_cut, tf.int32), line_of_part, count) > 0,
        }

    def _without_tags(self, lines: Tensor) -> tuple[Tensor, Tensor]:
        """`SourceTags.require_choice` and `SourceTags.split`."""
        config = self._trained().config
        tags, prefix = SourceTags.of(config, self._trained().tokenizers.source), config.decoding.source_prefix or ""
        checks = [code_points(lines).flat_values]  # which refuses text that is not UTF-8
        if tags.choices:
            is_told = has(prefix + lines, "|".join(map(as_pattern, tags.choices))) | ~has(lines, VISIBLE)
            problem = f"A line does not begin with one of {', '.join(tags.choices)}. This model needs that."
            checks.append(tf.Assert(tf.reduce_all(is_told), [problem]))
        with tf.control_dependencies(checks):
            lines = tf.strings.regex_replace(lines, f"^{as_pattern(prefix)}", "", replace_global=False)
        own = tf.strings.regex_replace(lines, f"(?s)^({tags.leading}).*", r"\1", replace_global=False)
        return prefix + own, tf.strings.regex_replace(lines, f"^{tags.leading}", "", replace_global=False)

    def _encode(self, tags: Tensor, texts: Tensor) -> tf.RaggedTensor:
        """No ids where there is nothing for the model to read."""
        is_real = has(texts, VISIBLE) & (self._source.encode(texts).row_lengths() > 0)
        return self._source.encode(tf.where(is_real, tags + texts, ""))

    def _parts_of(self, tags: Tensor, lines: Tensor) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """The texts and the gaps, with a row for each line."""
        config = self._trained().config
        limit = min(config.decoding.max_input_length or config.data.length_limits[0], self._positions)
        most_tokens = limit - config.data.source_end_token - len(self._openings[0])

        def split(tag_and_line: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            tag, line = tag_and_line

            def count_tokens(texts: Tensor) -> Tensor:
                return tf.cast(self._encode(tag, texts).row_lengths(), tf.int32)

            return tf.cond(
                tf.logical_or(config.decoding.split_sentences, count_tokens(line[None])[0] > most_tokens),
                lambda: split_line(line, count_tokens, max(1, most_tokens)),
                lambda: (line[None], tf.constant(["", ""])),
            )

        return tf.map_fn(split, (tags, lines), fn_output_signature=(tf.RaggedTensorSpec([None], tf.string, 0),) * 2)

    def _search_twice(self, ids: tf.RaggedTensor) -> tuple[Tensor, Tensor]:
        config, source = self._trained().config, self._trained().tokenizers.source
        if config.data.source_end_token:
            ids = tf.concat([ids, tf.fill([ids.nrows(), 1], source.end_id)], axis=1)
        for opening in self._openings[0]:
            ids = tf.concat([tf.fill([ids.nrows(), 1], opening), ids], axis=1)
        given = len(self._openings[1])
        asked = config.decoding.max_output_length and config.decoding.max_output_length + 1 + given
        longest = min(asked or config.data.length_limits[1], self._positions)
        usual = tf.minimum(usual_limit(tf.cast(ids.row_lengths(), tf.int32)) + given, self._positions)
        texts, is_cut = self._search(ids, tf.minimum(usual, asked) if asked else usual)
        cut = tf.where(is_cut & (usual < longest))
        again, is_cut_again = self._search(tf.gather(ids, cut[:, 0]), tf.fill([tf.size(cut)], longest))
        is_better = bool(asked) | ~is_cut_again
        cut, again, is_cut_again = (tf.boolean_mask(x, is_better) for x in (cut, again, is_cut_again))
        return tf.tensor_scatter_nd_update(texts, cut, again), tf.tensor_scatter_nd_update(is_cut, cut, is_cut_again)

    @tf.function(
        input_signature=[tf.RaggedTensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32)], autograph=False
    )
    def _search(self, ids: tf.RaggedTensor, limits: Tensor) -> tuple[Tensor, Tensor]:
        """Longest first, and a few hundred at a time, so that memory does not grow with the request."""
        sizes = tf.maximum(limits, usual_limit(tf.cast(ids.row_lengths(), tf.int32)))
        order = tf.argsort(sizes, direction="DESCENDING", stable=True)

        def search_next(done: Tensor, texts: Tensor, is_cut: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            members = order[done : done + _SENTENCES_A_SEARCH]
            members = tf.boolean_mask(members, 2 * tf.gather(sizes, members) >= sizes[members[0]])
            found = self._search_alike(tf.gather(ids, members).to_tensor(-1), tf.gather(limits, members))
            texts, is_cut = (
                tf.tensor_scatter_nd_update(x, members[:, None], new)
                for x, new in zip((texts, is_cut), found, strict=True)
            )
            return done + tf.size(members), texts, is_cut

        start = (0, tf.fill(tf.shape(limits), ""), limits < 0)
        return tuple(tf.while_loop(lambda done, *_: done < tf.size(limits), search_next, start)[1:])

    def _search_alike(self, source_ids: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
        settings, count, capacity = self._trained().config.decoding, tf.size(limits), tf.reduce_max(limits)
        search = search_of(settings, self._trained().tokenizers)
        size = tf.maximum(capacity, usual_limit(tf.shape(source_ids)[1]))
        slots = tf.clip_by_value(
            slots_within(SEARCH_BUDGET["cpu"], size, search.beams), 1, tf.minimum(count, settings.batch_size)
        )
        intake = tf.where(slots < count, tf.maximum(1, slots // 4), slots)
        predictor = Ensemble([self._model()], [{name: weight.read_value() for name, weight in self._weights.items()}])
        prefix = tf.where(tf.range(capacity) < search.opening, (*self._openings[1], -1)[0], -1)
        requests = Requests(source_ids, limits, tf.tile(prefix[None], [count, 1]), tf.zeros_like(limits))
        found = search_all(predictor, requests, slots, intake, search)
        with tf.control_dependencies(
            [tf.Assert(tf.reduce_all(found.is_finite), ["The model's output is not finite."])]
        ):
            texts = self._target.decode(
                tf.RaggedTensor.from_tensor(found.ids[:, 0], tf.cast(found.lengths[:, 0] - 1, tf.int64))
            )
        for pattern, replacement in ((rf"{_LINE_BREAK}\z", ""), (_LINE_BREAK, " "), (r"\x00", "\ufffd")):
            texts = tf.strings.regex_replace(texts, pattern, replacement, replace_global=not pattern.endswith(r"\z"))
        return texts, found.is_cut
