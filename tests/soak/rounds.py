"""One round: a family of near-twins, keyed by the library and judged by the oracle.

A round depends on its seed and number alone, and all its chunks are compared with each other.
Nothing is kept from one round to the next, which bounds the memory.
"""

import random
from collections import Counter

from soak.draws import Draws
from soak.ledger import Ledger
from soak.oracle import Oracle, place
from soak.spelling import Speller

STEPS = 150
MOST_MODELS = 6
FAULTS = ("wrong hits", "needless misses", "wrong spans")
READERS = [
    *[lambda keys: keys.digest_list()] * 8,
    lambda keys: [bytes.fromhex(text.rpartition(".")[2]) for text in keys.texts()],
    lambda keys: [key.digest for key in keys],
]


class Round:
    def __init__(self, libraries, seed, number):
        self.tally = Counter()
        self.first_fault = None
        self._libraries = libraries
        fastest, *others = libraries
        self._kernels = [fastest] * (1 + 4 * len(others)) + others
        self._rng = random.Random(f"{seed}/{number}")
        self._draws = Draws(self._rng)
        self._speller = Speller(self._rng, self.tally)
        self._oracle = Oracle()
        self._digests = Ledger()
        self._places = Ledger()
        self._engines = {}
        self._models = [self._draws.model()]
        self._prompts = []

    def run(self, steps=STEPS):
        rng = self._rng
        for step in range(steps):
            if step == 0 or rng.random() < 0.06:
                self._prompts = [*self._prompts[-30:], self._draws.prompt()]
            prompt = rng.choice(self._prompts[-rng.choice([1, 4, 1000]) :])
            if rng.random() < 0.9:
                prompt = self._draws.twin(prompt)
                self._prompts.append(prompt)
            is_tracked = rng.random() < self._draws.tracking
            (self._track if is_tracked else self._key)(self._model(), prompt)
        self.tally["rounds"] = 1
        self.tally["distinct"] = self._digests.distinct
        self.tally["distinct and met again"] = self._digests.met_again
        self.tally["hits"] = self.tally["chunks"] - self._digests.distinct
        return self

    def _model(self):
        rng = self._rng
        if rng.random() < 0.75:
            return self._models[0]
        if len(self._models) < MOST_MODELS:
            self._models.append(self._draws.twin_model(self._models[0]))
        return rng.choice(self._models)

    def _engine(self, kernel, model):
        if (kernel, model) not in self._engines:
            self._engines[kernel, model] = self._speller.engine(self._libraries[kernel], model)
        return self._engines[kernel, model]

    def _key(self, model, prompt, expected=None):
        kernel = self._rng.choice(self._kernels)
        request = self._speller.request(self._libraries[kernel], prompt)
        keys = self._engine(kernel, model).keys(request)
        self._judge(model, prompt, keys, kernel, expected or self._oracle.chunks(model, prompt))

    def _track(self, model, prompt):
        """A tracker grows towards `prompt`, strays from it and is cut back."""
        rng = self._rng
        kernel = rng.choice(self._kernels)
        library = self._libraries[kernel]
        count = self._draws.position(len(prompt.tokens))
        held = prompt.cut(count) if rng.random() < 0.7 else prompt
        tracker = self._engine(kernel, model).track(self._speller.request(library, held))
        taken = []
        for steps_left in reversed(range(rng.randint(1, 8))):
            if rng.random() < 0.35:
                last_few = len(held.tokens) - rng.randrange(3)
                count = rng.choice([self._draws.position(len(held.tokens)), max(last_few, 0)])
                held = held.cut(min(count, len(held.tokens)))
                tracker.truncate(len(held.tokens))
                self.tally["tracker cuts"] += 1
            else:
                tokens, media = self._growth(held, prompt)
                held = held.extended(tokens, media)
                tracker.extend(self._speller.tokens(tokens), self._speller.media(library, media))
                self.tally["tracker extensions"] += 1
                self.tally["streamed media"] += len(media)
            if not steps_left or rng.random() < 0.5:
                taken.append((held, tracker.keys))
        # Keys that were taken earlier are read only now, since later steps must not change them.
        for state, keys in taken:
            expected = self._oracle.chunks(model, state)
            self._judge(model, state, keys, kernel, expected)
            self.tally["chunks from trackers"] += len(keys)
            self._key(model, state, expected)

    def _growth(self, held, goal):
        rng = self._rng
        start = len(held.tokens)
        count = rng.choice([0, 1, 1, self._draws.length(), self._draws.length()])
        end = start + count if rng.random() < 0.6 else max(len(goal.tokens), start + count)
        tokens = goal.tokens[start:end]
        if not tokens or rng.random() < 0.2:
            tokens = self._draws.text(count)
        elif rng.random() < 0.3:
            tokens = self._draws.text(1) + tokens[1:]
        media = [item for item in goal.media if start <= item.offset < end]
        if rng.random() < 0.25:  # late, or ahead of its tokens
            media.append(self._draws.item(self._draws.position(end + self._draws.size)))
        return tokens, tuple(media)

    def _judge(self, model, prompt, keys, kernel, expected):
        tally = self.tally
        count = len(expected.spans)
        digests = self._rng.choice(READERS)(keys)
        tally["requests"] += 1
        if keys.spans != expected.spans or len(digests) != count:
            self._fault("wrong spans", 1, model, prompt, kernel)
            return
        if not count:
            return
        scope = str(keys[-1]).rpartition(".")[0]
        for findings in (
            self._digests.enter(expected.identities, digests),
            self._places.enter([place(model, prompt)], [scope]),
        ):
            if any(findings):
                self._fault("wrong hits", findings.wrong_hits, model, prompt, kernel)
                self._fault("needless misses", findings.needless_misses, model, prompt, kernel)
        weights = model.weights
        tally["chunks"] += count
        tally["tokens"] += expected.spans[-1][1]
        tally["chunks that bring in more than tokens"] += expected.influenced
        tally[f"chunks under {weights.hash}"] += count
        tally[f"chunks from the kernel {kernel}"] += count
        tally["chunks with lookahead"] += count * bool(weights.lookahead)
        tally["chunks that are segments"] += count * bool(weights.separator)

    def _fault(self, kind, count, model, prompt, kernel):
        self.tally[kind] += count
        if count and self.first_fault is None:
            self.first_fault = f"{kind} under the kernel {kernel}\n  {model}\n  {prompt}"
