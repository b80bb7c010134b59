"""A detector in YOLOv10's manner: it ends in TopK, and needs no suppression of overlaps."""

import torch
from torch import nn
from torch.nn import functional

CLASSES, BINS, DETECTIONS = 80, 16, 300
WIDTHS, STRIDES = (64, 128, 256), (8, 16, 32)


def layer(inputs, filters, size=1, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, filters, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), nn.SiLU())


class CrossStage(nn.Module):
    """Half of the channels go through residual blocks, and every stage's result is concatenated."""

    def __init__(self, inputs, filters, depth=1):
        super().__init__()
        half = filters // 2
        self.first, self.last = layer(inputs, filters), layer((2 + depth) * half, filters)
        self.blocks = nn.ModuleList(
            nn.Sequential(layer(half, half, 3), layer(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x):
        parts = list(self.first(x).chunk(2, dim=1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, dim=1))


class PoolingPyramid(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.last = layer(channels, channels // 2), layer(2 * channels, channels)

    def forward(self, x):
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, stride=1, padding=2))
        return self.last(torch.cat(parts, dim=1))


def stage(inputs, filters, depth=1):
    return nn.Sequential(layer(inputs, filters, 3, stride=2), CrossStage(filters, filters, depth))


class Head(nn.Module):
    """For each cell of one level, it returns a box in pixels and the classes' scores."""

    def __init__(self, channels, stride):
        super().__init__()
        self.stride, width = stride, 4 * BINS
        self.sides = nn.Sequential(
            layer(channels, width, 3), layer(width, width, 3), nn.Conv2d(width, width, 1)
        )
        self.scores = nn.Sequential(
            *(layer(channels, channels, 3, groups=channels), layer(channels, CLASSES)),
            *(layer(CLASSES, CLASSES, 3, groups=CLASSES), layer(CLASSES, CLASSES)),
            nn.Conv2d(CLASSES, CLASSES, 1),
        )

    def forward(self, x):
        batch, _, height, width = x.shape
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1) + 0.5
        odds = self.sides(x).reshape(batch, 4, BINS, -1).softmax(dim=2)
        before, after = (odds * torch.arange(BINS)[:, None]).sum(dim=2).chunk(2, dim=1)
        boxes = torch.cat([centres - before, centres + after], dim=1) * self.stride
        return torch.cat([boxes, self.scores(x).flatten(2).sigmoid()], dim=1)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        fine, middle, coarse = WIDTHS
        self.fine = nn.Sequential(layer(3, 16, 3, stride=2), stage(16, 32), stage(32, fine, 2))
        self.middle = stage(fine, middle, 2)
        self.coarse = nn.Sequential(stage(middle, coarse), PoolingPyramid(coarse))
        self.up = nn.ModuleList(CrossStage(3 * each, each) for each in (middle, fine))
        self.shrink = nn.ModuleList(layer(each, each, 3, stride=2) for each in (fine, middle))
        self.down = nn.ModuleList(CrossStage(3 * each, 2 * each) for each in (fine, middle))
        self.heads = nn.ModuleList(map(Head, WIDTHS, STRIDES))

    def forward(self, image):
        levels = [fine := self.fine(image), middle := self.middle(fine), self.coarse(middle)]
        for level, merge in zip((1, 0), self.up, strict=True):
            enlarged = functional.interpolate(levels[level + 1], scale_factor=2)
            levels[level] = merge(torch.cat([enlarged, levels[level]], dim=1))
        for level, shrink, merge in zip((1, 2), self.shrink, self.down, strict=True):
            levels[level] = merge(torch.cat([shrink(levels[level - 1]), levels[level]], dim=1))
        cells = torch.cat([head(x) for head, x in zip(self.heads, levels, strict=True)], dim=2)
        return best_detections(cells.transpose(1, 2))


def best_detections(cells):
    """Return rows of a box, a score and a class: the best pairs among the best cells."""
    _, best = cells[..., 4:].amax(dim=-1).topk(DETECTIONS)
    cells = cells.gather(1, best[..., None].expand(-1, -1, 4 + CLASSES))
    scores, pairs = cells[..., 4:].flatten(1).topk(DETECTIONS)
    boxes = cells[..., :4].gather(1, (pairs // CLASSES)[..., None].expand(-1, -1, 4))
    return torch.cat([boxes, scores[..., None], (pairs % CLASSES)[..., None].float()], dim=-1)
