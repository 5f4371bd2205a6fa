//! The losses of `torch.nn.functional`. Narrow floats are computed in `F32` and rounded once.

use super::{Array, Ignored};
use crate::builder::rules::promote::promote;
use crate::builder::{Function as F, Reduction::*};
use std::f64::consts::PI;

library! {
    composite mse_loss(input, target; weight: Option<Self>, reduction: &str = "mean") {
        (input.widened() - target).power(2).weighted(weight).loss(weight, reduction, &[input, target])
    }
    composite l1_loss(input, target; weight: Option<Self>, reduction: &str = "mean") {
        (input.widened() - target).abs().weighted(weight).loss(weight, reduction, &[input, target])
    }
    composite smooth_l1_loss(input, target; beta = 1.0, reduction: &str = "mean") {
        input.smooth_error(target, beta).loss(None, reduction, &[input, target])
    }
    composite huber_loss(input, target; delta = 1.0, weight: Option<Self>, reduction: &str = "mean") {
        (input.smooth_error(target, delta) * delta).weighted(weight).loss(None, reduction, &[input, target])
    }
    composite kl_div(input, target; log_target: bool, reduction: &str = "mean") {
        let (x, p) = (input.widened(), target.to(promote(target.dtype(), input.widened().dtype())));
        let losses = if log_target { p.exp() * (p - x) } else { p.apply(F::Xlogy, [p]) - p * x };
        losses.loss(None, reduction, &[input, target])
    }
    composite binary_cross_entropy(input, target; weight: Option<Self>, reduction: &str = "mean") {
        let x = input.widened();
        let [hit, miss] = [x.log(), (-x).apply(F::Log1p, [])].map(|log| log.at_least(-100));
        (target * (miss - hit) - miss).weighted(weight).loss(None, reduction, &[input, target])
    }
    composite binary_cross_entropy_with_logits(
        input, target; weight: Option<Self>, pos_weight: Option<Self>, reduction: &str = "mean"
    ) {
        input.logistic_error(target, pos_weight).weighted(weight).loss(None, reduction, &[input, target])
    }
    composite multilabel_soft_margin_loss(input, target; weight: Option<Self>, reduction: &str = "mean") {
        let losses = input.logistic_error(target, None).weighted(weight).average(&[-1], false);
        losses.loss(None, reduction, &[input, target])
    }
    composite soft_margin_loss(input, target; reduction: &str = "mean") {
        (-(input.widened() * target).apply(F::LogSigmoid, [])).loss(None, reduction, &[input, target])
    }
    composite hinge_embedding_loss(input, target; margin = 1.0, reduction: &str = "mean") {
        let losses = target.ne(1).then((margin - input.widened()).relu(), 0) + target.ne(-1).then(input, 0);
        losses.loss(None, reduction, &[input, target])
    }
    composite margin_ranking_loss(input1, input2, target; margin = 0.0, reduction: &str = "mean") {
        let losses = (margin - target * (input1.widened() - input2)).relu();
        losses.loss(None, reduction, &[input1, input2, target])
    }
    composite poisson_nll_loss(
        input, target; log_input: bool = true, full: bool, eps = 1e-8, reduction: &str = "mean"
    ) {
        let (x, k) = (input.widened(), target.widened());
        let losses = if log_input { x.exp() - k * x } else { x - k * (x + eps).log() };
        let stirling = || k.gt(1).then(k * k.log() - k + 0.5 * (2.0 * PI * k).log(), 0);
        if full { losses + stirling() } else { losses }.loss(None, reduction, &[input, target])
    }
    composite gaussian_nll_loss(input, target, var; full: bool, eps = 1e-6, reduction: &str = "mean") {
        let spread = if (1..input.rank()).contains(&var.rank()) { var.unsqueeze(-1) } else { var };
        let spread = spread.to(promote(spread.dtype(), input.widened().dtype())).at_least(eps);
        let losses = spread.log() + (input.widened() - target).power(2) / spread;
        let losses = if full { losses + (2.0 * PI).ln() } else { losses };
        (0.5 * losses).loss(None, reduction, &[input, target, var])
    }
    composite cosine_embedding_loss(input1, input2, target; margin = 0.0, reduction: &str = "mean") {
        let [a, b] = [input1, input2].map(Array::widened);
        let cosine = (a * b).total(-1) / (((a * a).total(-1) + 1e-12) * ((b * b).total(-1) + 1e-12)).sqrt();
        let losses = target.eq(1).then(1.0 - cosine, 0) + target.eq(-1).then((cosine - margin).relu(), 0);
        losses.loss(None, reduction, &[input1, input2, target])
    }
    composite triplet_margin_loss(
        anchor, positive, negative; margin = 1.0, p: f64 = 2, eps = 1e-6, swap: bool, reduction: &str = "mean"
    ) {
        let distance = |from: Self, to| from.widened().pairwise_distance(to, p, eps, false);
        let (near, far) = (distance(anchor, positive), distance(anchor, negative));
        let far = if swap { far.at_most(distance(positive, negative)) } else { far };
        (margin + near - far).relu().loss(None, reduction, &[anchor, positive, negative])
    }
    composite nll_loss(input, target; weight: Option<Self>, ignore_index = -100, reduction: &str = "mean") {
        let [losses, weights] = input.widened().at_labels(target, weight, ignore_index);
        losses.loss(Some(weights), reduction, &[input, target])
    }
    composite cross_entropy(
        input, target; weight: Option<Self>, ignore_index = -100, label_smoothing = 0.0,
        reduction: &str = "mean"
    ) {
        let dim = input.class_dim();
        let logs = input.widened().log_softmax(Some(dim), None, Ignored);
        let weighted = logs.weighted(weight.map(|weight| weight.laid_along(dim, input.rank())));
        let (mut losses, weights, counted) = if target.dtype().is_float() {
            (-(weighted * target).total(dim), None, input.like(true))
        } else {
            let [losses, weights] = logs.at_labels(target, weight, ignore_index);
            (losses, Some(weights), target.ne(ignore_index))
        };
        if label_smoothing.number() != Some(0.0) {
            // A share of 0 must not meet an infinite logarithm.
            let uniform = (counted & label_smoothing.ne(0)).then(weighted.average(&[dim], false), 0);
            losses = losses * (1.0 - label_smoothing) - uniform * label_smoothing;
        }
        losses.loss(weights, reduction, &[input, target])
    }
}

impl Array<'_> {
    fn weighted(self, weight: Option<Self>) -> Self {
        weight.map_or(self, |weight| self * weight)
    }

    /// Reduces these losses, whose mean counts each by its weight, to the promoted dtype of `inputs`.
    fn loss(self, weights: Option<Self>, reduction: &str, inputs: &[Self]) -> Self {
        let sum = |block: Self| block.reduce(Sum, &[], false);
        let reduced = match (
            self.choose(
                "reduction",
                reduction,
                &["none", "sum", "mean", "batchmean"].map(|name| (name, name)),
            ),
            weights,
        ) {
            ("none", _) => self,
            ("sum", _) => sum(self),
            ("mean", Some(weights)) => sum(self) / sum(weights),
            ("batchmean", _) if self.rank() > 1 => {
                self.sum((1..self.rank()).collect(), false, None).average(&[], false)
            }
            _ => self.average(&[], false),
        };
        reduced.to(inputs.iter().filter(|input| input.is_block()).map(|input| input.dtype()).reduce(promote))
    }

    fn smooth_error(self, target: Self, beta: Self) -> Self {
        let error = (self.widened() - target).abs();
        error.lt(beta).then(0.5 * error * error / beta, error - 0.5 * beta)
    }

    fn logistic_error(self, target: Self, pos_weight: Option<Self>) -> Self {
        let (x, log_sigmoid) = (self.widened(), self.widened().apply(F::LogSigmoid, []));
        x - x * target
            - pos_weight.map_or(log_sigmoid, |weight| log_sigmoid + log_sigmoid * target * (weight - 1))
    }

    fn class_dim(self) -> i64 {
        (self.rank() - 1).min(1)
    }

    /// The negated, weighted lanes that `labels` name, and their weights.
    fn at_labels(self, labels: Self, weight: Option<Self>, ignored: Self) -> [Self; 2] {
        let (dim, counted) = (self.class_dim(), labels.ne(ignored));
        let labels = counted.then(labels.checked(self.count(dim), "a loss's label"), -1);
        let hits = self.positions(dim).eq(labels.unsqueeze(dim));
        let weights =
            weight.map_or(counted, |weight| hits.then(weight.laid_along(dim, self.rank()), 0).total(dim));
        [-hits.then(self, 0).total(dim) * weights, weights]
    }
}
