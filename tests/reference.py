"""Independent float64 references. Nothing here calls the package."""

import math

import torch

JORDAN = (3.4445, -4.7750, 2.0315)
TABLES = {
    "polar_express": [
        (8.156554524902461, -22.48329292557795, 15.878769915207462),
        (4.042929935166739, -2.808917465908714, 0.5000178451051316),
        (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
        (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
        (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
    ],
    "you": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "cubic5": [
        (3.3656576, -3.3420992, 0.0),
        (2.5744352, -1.4957376, 0.0),
        (2.5368962, -1.4312570, 0.0),
        (2.4418906, -1.2764040, 0.0),
        (2.2230472, -0.9630650, 0.0),
    ],
    "deepseek_v4": 8 * [JORDAN] + 2 * [(2.0, -1.5, 0.5)],
}
RATIONAL = {
    "halley": lambda s: s * (1.431882 + 0.0476796 / (s**2 + 2.68123e-4)),
    "zolotarev": lambda s: (
        s * (0.96194 + 0.00921883 / (s**2 + 1.89608e-5) + 0.185278 / (s**2 + 0.00918606))
    ),
}
SCALES = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "spectral": lambda rows, columns: math.sqrt(rows / columns),
    "none": lambda rows, columns: 1.0,
}


def table_of(coefficients="jordan", steps=5):
    """The triples and the margin on the norm."""
    if coefficients == "jordan":
        return [JORDAN] * steps, 1.0
    if isinstance(coefficients, str):
        return TABLES[coefficients], 1.02 if coefficients == "polar_express" else 1.0
    return (coefficients if isinstance(coefficients[0], tuple) else [coefficients] * steps), 1.0


def by_svd(matrix, steps=5, eps=1e-7, coefficients="jordan", method="quintic"):
    """The iteration as a scalar map on singular values, with no matrix polynomial in sight."""
    table, margin = table_of(coefficients, steps)
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / (margin * s.norm(dim=-1, keepdim=True) + eps)
    if method in RATIONAL:
        s, table = RATIONAL[method](s), []
    for a, b, c in table:
        s = a * s + b * s**3 + c * s**5
    return u * s.unsqueeze(-2) @ vh


def plain_loop(matrix, dtype, steps=5, eps=1e-7, coefficients="jordan", emulate=False):
    """With `emulate`, half-precision products are made in float32 and rounded. Hardware sums in
    float32 too, and CPUs without it are up to 100 times slower."""
    table, margin = table_of(coefficients, steps)

    def product(left, right):
        if emulate and dtype.itemsize == 2:
            return (left.float() @ right.float()).to(dtype)
        return left @ right

    tall = matrix.size(-2) > matrix.size(-1)
    x = matrix.to(dtype).mT if tall else matrix.to(dtype)
    x = x / (margin * x.norm(dim=(-2, -1), keepdim=True) + eps)
    for a, b, c in table:
        r = product(x, x.mT)
        x = a * x + product(b * r + product(c * r, r), x)
    return x.mT if tall else x


def error(result, exact):
    """The largest relative error of any matrix."""
    result, exact = result.detach().cpu().double(), exact.detach().cpu().double()
    return ((result - exact).norm(dim=(-2, -1)) / exact.norm(dim=(-2, -1))).max().item()


def allowed_error(matrix, dtype, exact, **iteration):
    """The accuracy contract's bound for any input."""
    if dtype == torch.float64:
        return 1e-10
    factor, floor = {
        torch.bfloat16: (1.1, 0.05),
        torch.float16: (2, 5e-3),
        torch.float32: (10, 5e-4),
    }[dtype]
    plain = error(plain_loop(matrix, dtype, emulate=True, **iteration), exact)
    return max(factor * plain, floor) if math.isfinite(plain) else floor


def matrix_indices(shape, options):
    """For each independent matrix, the flat indices of its entries in the parameter."""
    indices = torch.arange(math.prod(shape)).view(shape)
    if options.get("muon_transposed"):
        indices = indices.mT
    *_, rows, columns = options.get("muon_shape") or indices.shape
    sizes = options.get("muon_split_sizes") or (rows,)
    for matrix in indices.reshape(-1, rows, columns):
        blocks = matrix.split(list(sizes) * (rows // sum(sizes)))
        for part in range(len(sizes)):
            yield torch.cat(blocks[part :: len(sizes)])


class Muon:
    """One parameter's Muon steps, written from the formulas."""

    def __init__(self, weight, **options):
        self.weight = weight.detach().cpu().double().clone(memory_format=torch.contiguous_format)
        self.momentum = torch.zeros_like(self.weight)
        self.row_moments, self.grafts, self.steps = {}, {}, 0
        self.options = options

    def step(self, gradient):
        get = self.options.get
        mu, lr, decay = get("momentum", 0.95), get("lr", 3e-4), get("weight_decay", 0.1)
        gradient = gradient.cpu().double() * (-1 if get("maximize") else 1)
        self.momentum = mu * self.momentum + gradient
        direction = gradient + mu * self.momentum if get("nesterov", True) else self.momentum
        update = torch.zeros_like(self.weight)
        for at, indices in enumerate(matrix_indices(self.weight.shape, self.options)):
            u, is_grafted = direction.flatten()[indices], get("lr_scale") == "graft_adamw"
            eps = 1e-300 if is_grafted else get("ns_eps", 1e-7)
            coefficients, method = get("ns_coefficients", "jordan"), get("ns_method", "quintic")
            o = by_svd(u, get("ns_steps", 5), eps, coefficients, method)
            if (beta := get("normuon_beta2")) is not None:
                v = beta * self.row_moments.get(at, 0) + (1 - beta) * o.square().mean(1, True)
                self.row_moments[at] = v
                even = o / (v.sqrt() + 1e-10)
                o = even * o.norm() / even.norm()
            if is_grafted:
                scale = self.graft(at, gradient.flatten()[indices], u, o)
            else:
                self.grafts.pop(at, None)
                scale = SCALES[get("lr_scale", "match_rms_adamw")](*o.shape)
            update.view(-1)[indices] = o * scale
        self.steps += 1
        decayed = update * self.weight >= 0 if get("cautious_decay") else 1
        self.weight = self.weight - lr * decay * self.weight * decayed - lr * update

    def graft(self, at, gradient, u, o):
        get = self.options.get
        mu, beta2 = get("momentum", 0.95), get("betas", (0.9, 0.95))[1]
        v, t, usual = self.grafts.get(at, (0.0, round(10 / (1 - mu)) if self.steps else 0, 3.0))
        t, square = t + 1, float(gradient.square().mean())
        v = beta2 * v + (1 - (beta2 if v else beta2**t)) * square
        weights = mu ** torch.arange(t, dtype=torch.float64)  # Of each gradient, the latest first.
        if get("nesterov", True):
            weights = mu * weights + (torch.arange(t) == 0)
        weights, size = weights / float(total := weights.sum()), 0.0
        if norm := float((average := u / total).norm()):
            rms, alignment = norm / math.sqrt(u.numel()), float((average / norm * o).sum())
            root = max(math.sqrt(v / (1 - beta2**t)), rms) + get("eps", 1e-8)
            damping = min(max((rms / (1.1 * root * float(weights.norm()))) ** 3, 0.5), 1)
            factor = damping * norm / (root * alignment)
            size = min(factor / math.sqrt(max(u.shape)), 1.1 * usual + 0.03)
        self.grafts[at] = v, t, 0.9 * usual + 0.1 * size if square else usual
        return size * math.sqrt(max(u.shape))
