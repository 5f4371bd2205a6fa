//! Normalisations, attention, pooling, and other functions that are a few lines of the rest.

use super::{Array, Dims, Ignored, Shape};
use crate::DType;
use crate::builder::{Function as F, Operand, Reduction, Reduction::*};

library! {
    composite layer_norm(
        input, normalized_shape: Shape, weight: Option<Self>, bias: Option<Self>, eps = 1e-5,
        _cudnn_enable: Ignored
    ) {
        input.standardized(normalized_shape.len(), true, eps).affine(weight, bias).to(input.float_dtype())
    }
    composite rms_norm(input, normalized_shape: Shape, weight: Option<Self>, eps: Option<Self>) {
        let least = if input.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let eps = eps.unwrap_or(input.like(least));
        input.standardized(normalized_shape.len(), false, eps).affine(weight, None).to(input.float_dtype())
    }
    composite group_norm(
        input, num_groups: i64, weight: Option<Self>, bias: Option<Self>, eps = 1e-5, _cudnn_enabled: Ignored
    ) {
        let sizes = vec![num_groups.into(), (input.length(1) / num_groups.max(1)).into()];
        let groups = input.unflatten(1, sizes.clone());
        let shape: Shape = sizes.into_iter().chain((2..input.rank()).map(|_| Operand::Int(1))).collect();
        let [weight, bias] = [weight, bias].map(|each| each.map(|each| each.reshape(shape.clone())));
        groups.layer_norm(shape[1..].into(), weight, bias, eps, Ignored).reshape(input.shape())
    }
    composite batch_norm(
        input, running_mean: Option<Self>, running_var: Option<Self>;
        weight: Option<Self>, bias: Option<Self>, training: bool, _momentum: Ignored, eps = 1e-5
    ) {
        let dims = training.then(|| (0..input.rank()).filter(|&dim| dim != 1).collect());
        input.over_channels(dims, [running_mean, running_var, weight, bias], eps)
    }
    composite instance_norm(
        input; running_mean: Option<Self>, running_var: Option<Self>, weight: Option<Self>,
        bias: Option<Self>, use_input_stats: bool = true, _momentum: Ignored, eps = 1e-5
    ) {
        let dims = use_input_stats.then(|| (2..input.rank()).collect());
        input.over_channels(dims, [running_mean, running_var, weight, bias], eps)
    }
    composite scaled_dot_product_attention(
        query, key, value, attn_mask: Option<Self>, dropout_p: f64 = 0, is_causal: bool,
        scale: Option<Self>, enable_gqa: bool
    ) {
        query.require(dropout_p == 0.0, "`dropout_p` must be 0 on blocks");
        let shared = |kv: Self| kv.repeated(kv.dim(-3), query.size(-3).floor_divide(kv.size(-3)), true);
        let [key, value] = if enable_gqa { [key, value].map(shared) } else { [key, value] };
        let scores = query.hl_dot(key.adjoint(), None, None);
        let mut scores = scores * scale.unwrap_or_else(|| query.count(-1).power(-0.5));
        let causal = is_causal.then(|| scores.isreal().tril(query.like(0)));
        for mask in attn_mask.into_iter().chain(causal) {
            let is_added = mask.dtype() != DType::Bool;
            scores = if is_added { scores + mask } else { mask.then(scores, f64::NEG_INFINITY) };
        }
        let is_hidden = scores.reduce(Max, &[-1], true).eq(f64::NEG_INFINITY);
        is_hidden.then(0.0, scores.softmax(Some(-1), None, Ignored)).to(value.dtype()).matmul(value, None)
    }

    /// The last `rank` dimensions are pooled.
    fn avg_pool(
        rank: i64, input, kernel_size: Dims, stride: Dims, padding: Dims = 0, ceil_mode: bool,
        count_include_pad: bool = true, divisor_override: Option<Self>
    ) {
        let wide = input.require(!ceil_mode, "`ceil_mode` must be false on blocks").widened();
        let sums = |x: Self, fill: bool| x.pooled(Sum, rank, [&kernel_size, &stride, &padding], fill.into());
        let divisor = divisor_override.unwrap_or_else(|| sums(wide.fill(wide.like(1)), count_include_pad));
        (sums(wide, false) / divisor).to(input.dtype())
    }
    composite max_pool(
        rank: i64, input, kernel_size: Dims, stride: Dims, padding: Dims = 0, dilation: Dims,
        ceil_mode: bool, return_indices: bool
    ) {
        let is_plain = dilation.iter().all(|&gap| gap == 1) && !ceil_mode && !return_indices;
        input.require(is_plain, "`dilation`, `ceil_mode` and `return_indices` must keep their defaults");
        input.pooled(Max, rank, [&kernel_size, &stride, &padding], Max.identity(input.dtype()).into())
    }

    fn trapezoid(y, x: Option<Self>; dx = 1, dim: i64 = -1) { y.trapezoids(x, dx, dim).total(dim) }
    fn cumulative_trapezoid(y, x: Option<Self>; dx = 1, dim: i64 = -1) {
        y.trapezoids(x, dx, dim).cumsum(dim, None)
    }
    fn histc(input, bins: i64 = 100, min: f64 = 0, max: f64 = 0) {
        input.require(bins > 0 && min <= max, "`histc` needs a bin, and a `min` that is not above `max`");
        let [low, high] = [(Min, min, -1), (Max, max, 1)].map(|(kind, given, margin)| {
            let own = |kind| input.reduce(kind, &[], false);
            if min < max { input.like(given) } else { own(kind) + own(Min).eq(own(Max)) * margin }
        });
        let values = input.flat();
        let places = ((values - low) * bins / (high - low)).apply(F::Floor, []).at_most(bins - 1);
        let hits = values.le(high).then(places, -1).unsqueeze(1).eq(input.like(0).up_to(bins).unsqueeze(0));
        hits.sum(vec![0], false, Some(DType::I32)).to(input.dtype())
    }
    fn unravel_index(indices, shape: Shape) -> Vec<Self> {
        let stride = |dim: usize| shape[dim + 1..].iter().fold(indices.like(1), |all, &size| all * size);
        (0..shape.len()).map(|dim| indices.to(DType::I64).floor_divide(stride(dim)) % shape[dim]).collect()
    }
    fn sum_to_size(input, size: Shape) {
        let leading = input.rank() - size.len() as i64;
        let is_unit = |dim: i64| input.like(size[(dim - leading) as usize]).eq(1).is_seen();
        let dims: Dims = (0..input.rank()).filter(|&dim| dim < leading || is_unit(dim)).collect();
        input.require(leading >= 0, "`sum_to_size` cannot add dimensions");
        let sums = if dims.is_empty() { input } else { input.reduce(Sum, &dims, true) };
        sums.squeeze(Some((0..leading).collect()))
    }
}

impl Array<'_> {
    /// Scaled to a mean square of 1 over its last `count` dimensions, and first centred if `centre`.
    fn standardized(self, count: usize, centre: bool, eps: Self) -> Self {
        let (wide, dims) = (self.widened(), Dims::from_iter(-(count as i64)..0));
        let wide = if centre { wide - wide.average(&dims, true) } else { wide };
        wide * ((wide * wide).average(&dims, true) + eps).rsqrt()
    }

    fn affine(self, weight: Option<Self>, bias: Option<Self>) -> Self {
        let scaled = weight.map_or(self, |weight| self * weight);
        bias.map_or(scaled, |bias| scaled + bias)
    }

    /// With `dims`, the statistics are the input's own along those. Else they are the first two `vectors`.
    fn over_channels(self, dims: Option<Dims>, vectors: [Option<Self>; 4], eps: Self) -> Self {
        let wide =
            self.require(self.rank() >= 2, "the block needs a second dimension, of channels").widened();
        let [mean, variance, weight, bias] =
            vectors.map(|each| each.map(|each| each.laid_along(1, self.rank())));
        let [variance, mean] = match (dims, variance.zip(mean)) {
            (Some(dims), None) => wide.spread(&dims, true, self.like(0), false),
            (None, Some((variance, mean))) => [variance, mean].map(|each| each.to(wide.dtype())),
            (Some(_), _) => {
                [self.require(false, "a block cannot update `running_mean`, so that must be `None`"); 2]
            }
            (None, _) => {
                [self.require(false, "`running_mean` and `running_var` are needed outside training"); 2]
            }
        };
        ((wide - mean) * (variance + eps).rsqrt()).affine(weight, bias).to(self.dtype())
    }

    /// Reduces windows of the last `rank` dimensions. One size, step or margin serves them all.
    fn pooled(self, kind: Reduction, rank: i64, [sizes, steps, margins]: [&Dims; 3], fill: Operand) -> Self {
        let each =
            |list: &Dims| Dims::from_iter(list.iter().copied().cycle().take(rank.clamp(0, 3) as usize));
        self.require(!sizes.is_empty(), "a pool needs a `kernel_size`");
        let padded = self.constant_pad_nd(
            each(margins).iter().rev().flat_map(|&margin| [margin; 2]).collect(),
            self.like(fill),
        );
        let windows = each(sizes).into_iter().zip(each(if steps.is_empty() { sizes } else { steps }));
        let dims: Dims = (-rank.clamp(0, 3)..0).collect();
        windows.fold(padded, |block, (size, step)| block.unfold(-rank, size, step)).reduce(kind, &dims, false)
    }

    fn trapezoids(self, x: Option<Self>, dx: Self, dim: i64) -> Self {
        let back = self.dim(dim) - self.rank();
        let laid = |x: Self| if x.rank() == 1 { x.laid_along(0, -back) } else { x };
        let widths = x.map_or(dx, |x| laid(x).diff(1, back, None, None));
        (self.slice(dim, Some(1), None) + self.slice(dim, None, Some(-1))) / 2 * widths
    }
}
