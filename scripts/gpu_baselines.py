"""Tuned PyTorch baselines for bench_gpu.py: float16, static caches, and each step a CUDA graph.

They take the same weights as ours. They choose greedily, apply no logit rules, and read no token
until the end, all of which is to their advantage.
"""

import torch
import torch._dynamo
import torch.nn.functional as F

HEAD_SIZE = 64
torch._dynamo.config.recompile_limit = 64  # two kinds of block, for each number of rows


def on_card(tensors):
    return {name: torch.from_numpy(value).cuda().half() for name, value in tensors.items()}


def under(weights, prefix):
    return {
        name[len(prefix) :]: value for name, value in weights.items() if name.startswith(prefix)
    }


def numbered(weights, prefix):
    count = len({name.split(".")[0] for name in under(weights, prefix)})
    return [under(weights, f"{prefix}{index}.") for index in range(count)]


def linear(w, name, x):
    return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def norm(w, name, x):
    return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])


def captured(step):
    """`step` as a CUDA graph's replay."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    return lambda keeps_its_tensors=step: graph.replay()


class Whisper:
    """Takes tensors as OpenAI names them. Attention is SDPA; q, k and v are one product."""

    def __init__(self, tensors):
        self.w = on_card(tensors)
        self.encoder, self.decoder = (numbered(self.w, f"{n}coder.blocks.") for n in ("en", "de"))
        for w in self.encoder + self.decoder:
            w["attn.key.bias"] = torch.zeros_like(w["attn.query.bias"])
            for part in ("weight", "bias"):
                each = [w[f"attn.{name}.{part}"] for name in ("query", "key", "value")]
                w[f"qkv.{part}"] = torch.cat(each)

    @staticmethod
    def heads(x):
        return x.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)

    @staticmethod
    def attend(w, name, x, *arguments):
        answers = F.scaled_dot_product_attention(*arguments)
        return x + linear(w, f"{name}.out", answers.transpose(1, 2).flatten(2))

    @staticmethod
    def feed_forward(w, x):
        return x + linear(w, "mlp.2", F.gelu(linear(w, "mlp.0", norm(w, "mlp_ln", x))))

    def encode(self, mel):
        top = under(self.w, "encoder.")
        x = F.gelu(F.conv1d(mel.mT, top["conv1.weight"], top["conv1.bias"], padding=1))
        x = F.gelu(F.conv1d(x, top["conv2.weight"], top["conv2.bias"], stride=2, padding=1))
        x = x.mT.contiguous() + top["positional_embedding"]
        for w in self.encoder:
            qkv = self.heads(linear(w, "qkv", norm(w, "attn_ln", x))).chunk(3, dim=1)
            x = self.feed_forward(w, self.attend(w, "attn", x, *qkv))
        return norm(top, "ln_post", x)

    @torch.inference_mode()
    def transcriber(self, windows, steps):
        """A function that encodes this many windows and decodes them, and gives the last logits."""
        top = under(self.w, "decoder.")
        table, positions = top["token_embedding.weight"], top["positional_embedding"]
        room = -(-steps // 16) * 16

        def cache(length):
            shape = (len(self.decoder), 2, windows, table.shape[1] // HEAD_SIZE, length, HEAD_SIZE)
            return table.new_zeros(shape)

        past, audio, logits = cache(room), cache(1500), table.new_zeros((windows, len(table)))
        ids, position = (torch.zeros(n, dtype=torch.long, device="cuda") for n in (windows, 1))
        order = torch.arange(room, device="cuda")[None]

        def step():
            x = (table[ids] + positions[position])[:, None]
            mask = torch.where(order <= position, 0, -torch.inf).half()
            for w, own, attended in zip(self.decoder, past, audio, strict=True):
                qkv = self.heads(linear(w, "qkv", norm(w, "attn_ln", x))).unflatten(1, (3, -1))
                own.index_copy_(3, position, qkv[:, 1:].transpose(0, 1))
                x = self.attend(w, "attn", x, qkv[:, 0], *own, mask)
                queries = self.heads(linear(w, "cross_attn.query", norm(w, "cross_attn_ln", x)))
                x = self.feed_forward(w, self.attend(w, "cross_attn", x, queries, *attended))
            torch.mm(norm(top, "ln", x)[:, 0], table.T, out=logits)
            torch.argmax(logits, -1, out=ids)
            position.add_(1)

        replay = captured(step)

        @torch.inference_mode()
        def transcribe(mel, first_id, steps=steps):
            for first in range(0, windows, 16):
                features = self.encode(torch.from_numpy(mel[first : first + 16]).cuda().half())
                for w, attended in zip(self.decoder, audio, strict=True):
                    for pool, name in zip(attended, ("key", "value"), strict=True):
                        pool[first : first + 16] = self.heads(
                            linear(w, f"cross_attn.{name}", features)
                        )
            ids.fill_(first_id), position.zero_()
            for _ in range(steps):
                replay()
            return logits[0].float().cpu().numpy()

        return transcribe


@torch.compile(dynamic=False, fullgraph=True)
def rwkv_block(w, x, v_first, shifts, state):
    """RWKV-7, with its elementwise work fused by torch.compile. Its state is float32, like ours."""

    def heads(x):
        return x.float().unflatten(-1, (-1, HEAD_SIZE))

    def low_rank(name, x, inner=lambda x: x):
        return inner(x @ w[f"att.{name}1"]) @ w[f"att.{name}2"]

    normed = norm(w, "ln1", x)
    xr, xw, xk, xv, xa, xg = (torch.lerp(normed, shifts[0], w[f"att.x_{n}"]) for n in "rwkvag")
    r, k, v = (
        linear(w, f"att.{n}", y) for n, y in [("receptance", xr), ("key", xk), ("value", xv)]
    )
    decay = torch.exp(-0.606531 * heads(w["att.w0"] + low_rank("w", xw, torch.tanh)).sigmoid())
    a = (w["att.a0"] + low_rank("a", xa)).sigmoid()
    if v_first is not None:
        v = torch.lerp(v, v_first, (w["att.v0"] + low_rank("v", xv)).sigmoid())
    erase = F.normalize(heads(k * w["att.k_k"]), dim=-1)
    r, k, values = heads(r), heads(k * (1 + (a - 1) * w["att.k_a"])), heads(v)
    old = (state * erase[:, :, None]).sum(-1, keepdim=True)  # (rows, heads, value, key)
    after = state * decay[:, :, None] - old * (erase * heads(a))[:, :, None]
    after = after + values[..., None] * k[:, :, None]
    y = F.layer_norm((after * r[:, :, None]).sum(-1), (HEAD_SIZE,), eps=64e-5).flatten(1)
    own = ((r * k * w["att.r_k"]).sum(-1, keepdim=True) * values).flatten(1)
    y = (y * w["att.ln_x.weight"] + w["att.ln_x.bias"] + own) * low_rank("g", xg, torch.sigmoid)
    x = x + linear(w, "att.output", y.half())
    again = norm(w, "ln2", x)
    hidden = linear(w, "ffn.key", torch.lerp(again, shifts[1], w["ffn.x_k"])).relu().square()
    shifts.copy_(torch.stack([normed, again])), state.copy_(after)
    return x + linear(w, "ffn.value", hidden), v if v_first is None else v_first


class Rwkv7:
    def __init__(self, tensors):
        self.w = {name: value.squeeze() for name, value in on_card(tensors).items()}
        self.blocks = numbered(self.w, "blocks.")

    @torch.no_grad()
    def decoder(self, rows):
        """A function that decodes this many rows from a blank state, and gives the last logits."""
        table = self.w["emb.weight"]
        width, logits = table.shape[1], table.new_zeros((rows, len(table)))
        shape = (rows, width // HEAD_SIZE, HEAD_SIZE, HEAD_SIZE)
        shifts = [table.new_zeros((2, rows, width)) for _ in self.blocks]
        states = [torch.zeros(shape, device="cuda") for _ in self.blocks]
        ids = torch.zeros(rows, dtype=torch.long, device="cuda")

        def step():
            x, v_first = norm(self.blocks[0], "ln0", table[ids]), None
            for w, *own in zip(self.blocks, shifts, states, strict=True):
                x, v_first = rwkv_block(w, x, v_first, *own)
            torch.mm(norm(self.w, "ln_out", x), self.w["head.weight"].T, out=logits)
            torch.argmax(logits, -1, out=ids)

        replay = captured(step)

        def decode(first_id, steps):
            ids.fill_(first_id)
            for part in shifts + states:
                part.zero_()
            for _ in range(steps):
                replay()
            return logits[0].float().cpu().numpy()

        return decode
