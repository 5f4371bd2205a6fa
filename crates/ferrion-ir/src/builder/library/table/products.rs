//! Matrix and vector products.

use super::{Array, Dims};
use crate::builder::Reduction::Sum;
use crate::builder::rules::promote::{promote, widened};
use crate::{DType, ErrorKind};

library! {
    fn hl_dot(mat1, mat2, acc: Option<Self>, out_dtype: Option<DType>) {
        let (rhs, acc) = (mat2.block(), acc.map(Array::block));
        mat1.map(|b, lhs| b.dot(lhs, rhs, acc, out_dtype))
    }
    fn matmul(input, other, out_dtype: Option<DType>) {
        let rhs = other.block();
        input.map(|b, lhs| b.matmul(lhs, rhs, out_dtype))
    }
    fn mm(input, mat2, out_dtype: Option<DType>) { input.matmul(mat2, out_dtype) }
    fn mv(input, vec) { input.matmul(vec, None) }
    fn int_mm(input, mat2) { input.hl_dot(mat2, None, None) }
    fn addmm(input, mat1, mat2, out_dtype: Option<DType>; beta = 1, alpha = 1) {
        if [beta, alpha].map(Array::number) == [Some(1.0); 2] {
            return mat1.hl_dot(mat2, Some(input), out_dtype);
        }
        input.plus_product(mat1.hl_dot(mat2, None, None), beta, alpha).to(out_dtype.unwrap_or(input.dtype()))
    }
    fn addmv(input, mat, vec; beta = 1, alpha = 1) { input.addmm(mat, vec, None, beta, alpha) }
    fn baddbmm(input, batch1, batch2, out_dtype: Option<DType>; beta = 1, alpha = 1) {
        input.addmm(batch1, batch2, out_dtype, beta, alpha)
    }
    fn addbmm(input, batch1, batch2; beta = 1, alpha = 1) {
        input.plus_product(batch1.hl_dot(batch2, None, None).total(0), beta, alpha).to(input.dtype())
    }
    fn addr(input, vec1, vec2; beta = 1, alpha = 1) {
        input.plus_product(vec1.outer(vec2), beta, alpha).to(input.dtype())
    }
    fn linear(input, weight, bias: Option<Self>) {
        let (columns, dtype) = (weight.t(), Some(input.dtype()));
        if bias.is_some() { input.hl_dot(columns, bias, dtype) } else { input.matmul(columns, None) }
    }
    fn outer(input, vec2) { input.unsqueeze(1) * vec2.unsqueeze(0) }
    fn linalg_vecdot(x, y; dim: i64 = -1) {
        let dtype = promote(x.dtype(), y.dtype());
        (x.to(widened(dtype)) * y.to(widened(dtype))).total(dim).to(dtype)
    }
    fn vdot(input, other) {
        if (input.rank(), other.rank()) != (1, 1) {
            let cause = "`torch.dot` takes two vectors";
            input.refuse(ErrorKind::RankMismatch, cause, "For matrices, use `@` or `hl.dot`.");
        }
        input.linalg_vecdot(other, -1)
    }
    fn dot(input, tensor) { input.vdot(tensor) }
    fn inner(input, other) {
        let has_number = input.rank().min(other.rank()) == 0;
        if has_number { input * other } else { input.tensordot(other, vec![-1], vec![-1]) }
    }
    fn bilinear(input1, input2, weight, bias: Option<Self>) {
        let product = Array::einsum("...i,oij,...j->...o", vec![input1, weight, input2]);
        bias.map_or(product, |bias| product + bias)
    }
    fn kron(input, other) {
        let rank = input.rank().max(other.rank());
        let spaced = |x: Self, gap| (0..rank).fold(x.with_rank(rank), |x, dim| x.unsqueeze(2 * dim + gap));
        (0..rank).fold(spaced(input, 1i64) * spaced(other, 0), |block, dim| block.flatten(dim, dim + 1))
    }
    fn linalg_cross(input, other; dim: i64 = -1) {
        if input.length(dim) != 3 {
            let cause = format!("`cross` needs length 3 in dimension {dim}");
            input.refuse(ErrorKind::ShapeMismatch, cause, "Pass `dim`.");
        }
        let rolled = |block: Self, shift: i64| block.roll(vec![shift.into()], vec![dim]);
        rolled(input, 2) * rolled(other, 1) - rolled(input, 1) * rolled(other, 2)
    }
    /// Its dimension is by default the first of length 3.
    fn cross(input, other, dim: Option<i64>) {
        let first = || (0..input.rank()).find(|&dim| input.size(dim).eq(3).is_seen());
        input.linalg_cross(other, dim.or_else(first).unwrap_or(-1))
    }
    fn tensordot(a, b, dims_a: Dims, dims_b: Dims) {
        a.require(dims_a.len() == dims_b.len(), "`tensordot` needs as many dimensions of `a` as of `b`");
        let partner = |dim| dims_b.iter().position(|&own| b.dim(own) == dim).and_then(|at| dims_a.get(at));
        let label = |dim| partner(dim).map_or(-1 - dim, |&partner| a.dim(partner));
        let (left, right): (Dims, Dims) = ((0..a.rank()).collect(), (0..b.rank()).map(label).collect());
        let mut result = [&left[..], &right].concat();
        result.retain(|label| left.contains(label) != right.contains(label));
        contract(&[Labelled(a, left), Labelled(b, right)], &result)
    }
    fn einsum(equation: &str, operands: Vec<Self>) {
        let (first, equation) = (operands[0], equation.replace(' ', ""));
        let (inputs, output) = equation.split_once("->").unzip();
        let inputs = inputs.unwrap_or(&equation);
        let terms: Vec<&str> = inputs.split(',').collect();
        let cause = format!("`einsum` has {} terms, but {} operands", terms.len(), operands.len());
        first.require(terms.len() == operands.len(), &cause);
        let covered = |term: &str, block: Self| block.rank() - term.replace("...", "").len() as i64;
        let widest = terms.iter().zip(&operands).map(|(term, &x)| covered(term, x)).max().unwrap_or(0);
        let labelled = |(term, &x): (&&str, &Self)| Labelled(x, x.labels(term, covered(term, x)));
        let operands: Vec<_> = terms.iter().zip(&operands).map(labelled).collect();
        let once = ('A'..='Z').chain('a'..='z').filter(|&letter| inputs.matches(letter).count() == 1);
        let output = output.map_or_else(|| "...".chars().chain(once).collect(), String::from);
        let result = first.labels(&output, if output.contains("...") { widest } else { 0 });
        let is_given = |label| operands.iter().any(|operand| operand.1.contains(label));
        let is_sound = |(at, label)| is_given(label) && !result[..at].contains(label);
        let cause = format!("each label of the result {output:?} must come once, and from an operand");
        first.require(result.iter().enumerate().all(is_sound), &cause);
        contract(&operands, &result)
    }
}

impl Array<'_> {
    /// `beta * self + alpha * product`. With `beta` 0, PyTorch ignores `self`, even its NaNs.
    fn plus_product(self, product: Self, beta: Self, alpha: Self) -> Self {
        match beta.number() {
            Some(0.0) => product * alpha,
            Some(_) => Array::add(product * alpha, self, beta),
            None => Array::add(product * alpha, beta.eq(0).then(0, self), beta),
        }
    }

    /// The labels of a term of `einsum`. The `covered` dimensions under an ellipsis count back from -1.
    fn labels(self, term: &str, covered: i64) -> Dims {
        let (before, after) = term.split_once("...").unwrap_or((term, ""));
        let is_letters = before.bytes().chain(after.bytes()).all(|byte| byte.is_ascii_alphabetic());
        let fits = is_letters && (covered == 0 || covered > 0 && term.contains("..."));
        self.require(fits, &format!("the term {term:?} of `einsum` does not fit the rank of its block"));
        before.bytes().map(i64::from).chain(-covered..0).chain(after.bytes().map(i64::from)).collect()
    }
}

/// A block, and a label for each of its dimensions.
#[derive(Clone)]
struct Labelled<'a>(Array<'a>, Dims);

impl<'a> Labelled<'a> {
    fn dims(&self, is_wanted: impl Fn(&i64) -> bool) -> Dims {
        (0..).zip(&self.1).filter(|(_, label)| is_wanted(label)).map(|(dim, _)| dim).collect()
    }

    /// With its dimensions in `order`, and length 1 for the labels that it lacks.
    fn arranged(&self, order: &[i64]) -> Array<'a> {
        let block =
            self.0.permute(order.iter().flat_map(|wanted| self.dims(|label| label == wanted)).collect());
        (0..)
            .zip(order)
            .filter(|(_, label)| !self.1.contains(label))
            .fold(block, |block, (dim, _)| block.unsqueeze(dim))
    }

    fn summed(mut self, kept: &[i64]) -> Self {
        let dims = self.dims(|label| !kept.contains(label));
        self.1.retain(|label| kept.contains(label));
        Labelled(if dims.is_empty() { self.0 } else { self.0.reduce(Sum, &dims, false) }, self.1)
    }

    fn without_repeats(mut self) -> Self {
        while let Some([first, second, ..]) =
            self.1.iter().map(|own| self.dims(|label| label == own)).find(|dims| dims.len() > 1).as_deref()
        {
            let label = self.1.remove(*second as usize);
            self.1.remove(*first as usize);
            self.1.push(label);
            self.0 = self.0.diagonal(0, *first, *second);
        }
        self
    }

    /// A matrix product where the labels make one, with all other labels as its batch.
    fn times(self, other: Self, kept: &[i64]) -> Self {
        let (left, right) =
            (self.clone().summed(&[kept, &other.1].concat()), other.summed(&[kept, &self.1].concat()));
        let labels: Dims =
            left.1.iter().chain(right.1.iter().filter(|label| !left.1.contains(label))).copied().collect();
        let last_outside =
            |labels: &[i64], others: &[i64]| labels.iter().copied().rfind(|label| !others.contains(label));
        let product = match [
            last_outside(&left.1, &right.1),
            last_outside(&labels, kept),
            last_outside(&right.1, &left.1),
        ] {
            [Some(row), Some(inner), Some(column)] => {
                let batch = labels.iter().copied().filter(|label| ![row, inner, column].contains(label));
                let [lhs, rhs, own] = [[row, inner], [inner, column], [row, column]]
                    .map(|matrix| Dims::from_iter(batch.clone().chain(matrix)));
                Labelled(left.arranged(&lhs).hl_dot(right.arranged(&rhs), None, None), own)
            }
            _ => {
                let [first, second] =
                    [left, right].map(|each| each.arranged(&labels).to(widened(each.0.dtype())));
                Labelled(first * second, labels)
            }
        };
        product.summed(kept)
    }
}

/// Multiplies the operands, of which there is at least one, and sums over the labels that `result` lacks.
fn contract<'a>(operands: &[Labelled<'a>], result: &[i64]) -> Array<'a> {
    let dtype = operands.iter().map(|operand| operand.0.dtype()).reduce(promote);
    let mut total = operands[0].clone().without_repeats();
    for (at, operand) in operands.iter().enumerate().skip(1) {
        let kept: Dims =
            result.iter().chain(operands[at + 1..].iter().flat_map(|later| &later.1)).copied().collect();
        total = Labelled(total.0.to(dtype), total.1).times(operand.clone().without_repeats(), &kept);
    }
    total.summed(result).arranged(result).to(dtype)
}
