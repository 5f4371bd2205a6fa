//! A kernel's gradient: runs its root loops, and then the kernels derived from each, from the last to the first.

use super::{COMPILING, Kernel, Key, Variant};
use crate::arguments::{Call, Given};
use crate::language::trace::{Root, misuse};
use crate::workspace::Lent;
use crate::{Arguments, Effort, Gradients, Tensor, View, tile, tuning};
use ferrion_ir::program::{Expr, tensor_uses};
use ferrion_ir::{self as ir, EntityRef, Error, ErrorKind, Number, Result};
use ferrion_opt::derive::{Backward, Derivative, Gradient, Group, Layout, Request, Scratch, Slot, Step};
use ferrion_runtime::cuda::Gpu;
use ferrion_runtime::tuning::{Built, Policy};
use ferrion_runtime::{Cache, Device, Executable, Mode, TensorArgument, without_panic};
use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, OnceLock, PoisonError};

/// What derived kernels expect of a gradient's address.
const ALIGNMENT: u32 = 16;

/// Joins the gradients that two root loops give one tensor.
static ADD: LazyLock<Kernel<(Tensor, Tensor)>> = LazyLock::new(|| {
    fn add_gradient(total: Tensor, more: Tensor) {
        tile(total.size(0), |at| total.store(at, total.load(at) + more.load(at)));
    }
    Kernel::new(add_gradient).effort(Effort::None)
});

/// The reverse mode of one root loop.
pub struct Reverse {
    /// It takes the loop's place, and also writes `saved`.
    forward: Option<(Step, Executable)>,
    saved: Vec<Scratch>,
    /// The loop's tensors that the backward reads, and that a later loop overwrites.
    kept: BTreeSet<ir::Tensor>,
    /// Each group's argument, and whether the loop writes it.
    groups: Vec<(usize, bool)>,
    backward: Backward,
    /// For each step of the backward. It is tuned when it first has its inputs.
    built: Vec<OnceLock<Built>>,
}

/// What a root loop leaves for its backward.
struct Residuals {
    saved: Vec<Lent>,
    /// By the loop's tensors.
    primals: Vec<Lent>,
}

impl<P> Kernel<P> {
    /// As [`Kernel::run`], and then computes gradients. `gradients` has an entry for each argument:
    ///
    /// - `&seed` for a tensor that the kernel writes: the gradient of its new contents.
    /// - `&mut gradient` for a tensor that it reads. This is overwritten. If the kernel also writes the tensor, it
    ///   starts as the seed, and ends as the gradient of the old contents.
    /// - `()` for a number, and for a tensor that has or needs no gradient.
    ///
    /// A gradient is in row-major order, and has its tensor's dtype and sizes. The derived kernels are tuned with the
    /// kernel's effort, whether or not it has a config.
    pub fn gradient<'a>(
        &self,
        arguments: impl Arguments<'a, P>,
        gradients: impl Gradients<'a, P>,
    ) -> Result<()> {
        let call = Call::of(arguments)?;
        call.require_cpu("gradient", "launch_gradient")?;
        // SAFETY: as in `run`.
        unsafe { self.differentiate(&call, gradients) }
    }

    /// As [`Kernel::gradient`], and on a GPU it queues the kernels on the stream of its views.
    ///
    /// # Safety
    /// As for [`Kernel::launch`].
    pub unsafe fn launch_gradient<'a>(
        &self,
        arguments: impl Arguments<'a, P>,
        gradients: impl Gradients<'a, P>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.differentiate(&Call::of(arguments)?, gradients) }
    }

    /// # Safety
    /// As for [`Kernel::launch`].
    unsafe fn differentiate<'a>(&self, call: &Call<'a>, gradients: impl Gradients<'a, P>) -> Result<()> {
        let mut given = Given { call: call.with([], []), places: Vec::new() };
        gradients.add_to(&mut given)?;
        let Given { call: views, places } = &given;
        let given =
            Vec::from_iter(places.iter().map(|at| at.map(|at| (&views.tensors[at], views.are_mutable[at]))));
        for (at, (tensor, gradient)) in call.tensors.iter().zip(&given).enumerate() {
            gradient.map_or(Ok(()), |(gradient, _)| check_layout(at, tensor, gradient))?;
        }
        // SAFETY: the variant and its reverse mode are those of this call, and the gradients are laid out as that states.
        unsafe {
            let variant = self.variant(call)?;
            let reverses =
                self.reverses(&variant, call, Vec::from_iter(given.iter().map(|it| it.map(|it| it.1))))?;
            let loops = || variant.roots.iter().zip(&variant.built.executables).zip(reverses.iter());
            let mut residuals = Vec::new();
            for ((root, executable), reverse) in loops() {
                residuals.push(self.forward(call, root, executable, reverse)?);
            }
            let (written, mut current) = (written_by(&variant.roots), Vec::new());
            for (at, gradient) in given.iter().enumerate() {
                current.push(match gradient.filter(|_| written.contains(&at)) {
                    Some((seed, _)) if seed.alignment() < ALIGNMENT => {
                        let copy = Lent::new(call, bytes(seed))?;
                        call.copy(copy.address, seed.address, bytes(seed))?;
                        Some(copy)
                    }
                    seed => seed.map(|(seed, _)| Lent::borrowed(seed.address)),
                });
            }
            // The first gradient of a tensor that is only read goes straight to the caller.
            let mut homes = Vec::from_iter(given.iter().enumerate().map(|(at, it)| {
                it.filter(|it| it.1 && it.0.alignment() >= ALIGNMENT && !written.contains(&at))
                    .map(|it| it.0.address)
            }));
            for (((root, _), reverse), residuals) in loops().zip(residuals).rev() {
                self.backward(call, root, reverse, &residuals, &mut current, &mut homes)?;
            }
            for (gradient, found) in given.into_iter().zip(current) {
                match (gradient, found) {
                    (Some((to, true)), None) => call.zero(to.address, bytes(to))?,
                    (Some((to, true)), Some(found)) if found.address != to.address => {
                        call.copy(to.address, found.address, bytes(to))?
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// `given` says of each tensor whether it has a gradient, and whether that is asked for.
    fn reverses(&self, variant: &Variant, call: &Call, given: Vec<Option<bool>>) -> Result<Arc<[Reverse]>> {
        let key = Key::from_iter(given.iter().map(|it| it.map_or(-1, i64::from)));
        let mut known = variant.reverses.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = known.get(&key) {
            return Ok(found.clone());
        }
        let (roots, written) = (&variant.roots, written_by(&variant.roots));
        if let Some(at) = (0..given.len()).find(|at| given[*at] == Some(false) && !written.contains(at)) {
            let cause = format!(
                "the gradient of tensor {at} is read-only, but the kernel does not write that tensor"
            );
            return Err(misuse(cause).remedy("Pass the gradient as `&mut`, or `()` in its place."));
        }
        let mut is_seeded =
            Vec::from_iter((0..given.len()).map(|at| given[at].is_some() && written.contains(&at)));
        if !is_seeded.contains(&true) {
            return Err(
                misuse("no tensor that the kernel writes has a gradient").remedy("Pass one for a result.")
            );
        }
        let backend = Mode::from_environment()?.backend(call.device(), self.threads)?;
        let multiprocessors = match call.device() {
            Device::Cpu => 0,
            Device::Cuda(ordinal) => Gpu::get(ordinal)?.target.multiprocessors,
        };
        let (mut is_wanted, mut derivatives) =
            (Vec::from_iter(given.iter().map(|&it| it == Some(true))), Vec::new());
        for (root, executable) in roots.iter().zip(&variant.built.executables) {
            let writes = written_by(std::slice::from_ref(root));
            let has_gradient =
                |at: &usize| call.tensors[*at].dtype.is_float() && (is_wanted[*at] || writes.contains(at));
            let members =
                Vec::from_iter(root.tensors.iter().copied().enumerate().filter(|it| has_gradient(&it.1)));
            let group = |&(member, at): &(usize, usize)| Group {
                members: vec![ir::Tensor::new(member)],
                is_wanted: is_wanted[at],
                layout: Layout::Contiguous,
            };
            let request = Request {
                groups: members.iter().map(group).collect(),
                block_sizes: executable.schedule().block_sizes.clone(),
                multiprocessors,
                ..Request::default()
            };
            if request.groups.iter().any(|group| group.is_wanted) {
                members.iter().for_each(|&(_, at)| is_wanted[at] = true);
            }
            let groups = Vec::from_iter(members.iter().map(|(_, at)| (*at, writes.contains(at))));
            derivatives.push((without_panic(|| Derivative::new(&root.whole, request))?, groups));
        }
        let mut reverses = Vec::new();
        for (at, (derivative, groups)) in derivatives.into_iter().enumerate().rev() {
            let seeded = Vec::from_iter(groups.iter().map(|&(at, is_written)| is_written && is_seeded[at]));
            let backward = without_panic(|| derivative.backward(&seeded))?;
            for (&(at, is_written), &gradient) in groups.iter().zip(&backward.gradients) {
                is_seeded[at] = gradient != Gradient::None || is_seeded[at] && !is_written;
            }
            let build = |step: Step| {
                let (kernel, schedule) =
                    ((*step.kernel).clone().expanded(), variant.built.executables[at].schedule());
                let executable = Executable::build(&*backend, &kernel, schedule, &Cache::from_environment())?;
                executable.keep_loaded();
                Ok((step, executable))
            };
            let later = written_by(&roots[at + 1..]);
            reverses.insert(
                0,
                Reverse {
                    forward: derivative.forward.map(build).transpose()?,
                    saved: derivative.saved,
                    kept: derivative
                        .reads
                        .into_iter()
                        .filter(|it| later.contains(&roots[at].tensors[it.index()]))
                        .collect(),
                    groups,
                    built: backward.steps.iter().map(|_| OnceLock::new()).collect(),
                    backward,
                },
            );
        }
        Ok(known.entry(key).or_insert(reverses.into()).clone())
    }

    /// # Safety
    /// As for [`Call::launch`].
    unsafe fn forward(
        &self,
        call: &Call,
        root: &Root,
        executable: &Executable,
        reverse: &Reverse,
    ) -> Result<Residuals> {
        let primals = root.tensors.iter().map(|&at| Lent::borrowed(call.tensors[at].address)).collect();
        let mut residuals = Residuals { saved: allocate(call, root, &reverse.saved)?, primals };
        // SAFETY: the step takes the loop's own tensors, and those that it has described.
        unsafe {
            match &reverse.forward {
                None => call.launch(root, executable, self.threads)?,
                Some((step, executable)) => step_call(call, root, step, &|slot| residuals.find(slot))?
                    .launch_all(executable, self.threads)?,
            }
            for tensor in &reverse.kept {
                let original = &call.tensors[root.tensors[tensor.index()]];
                let copy = Lent::like(call, original)?;
                call.copy_elements(copy.address, original)?;
                residuals.primals[tensor.index()] = copy;
            }
        }
        Ok(residuals)
    }

    /// Turns the gradients of the arguments after the loop, which `current` holds, into those before it.
    ///
    /// # Safety
    /// As for [`Call::launch`].
    unsafe fn backward(
        &self,
        call: &Call,
        root: &Root,
        reverse: &Reverse,
        residuals: &Residuals,
        current: &mut [Option<Lent>],
        homes: &mut [Option<u64>],
    ) -> Result<()> {
        let (Reverse { backward, groups, .. }, mut shadows) = (reverse, Vec::new());
        let seed = |at: usize| {
            current[at].as_ref().map(|it| it.address).ok_or_else(|| Error::internal("a seed is missing"))
        };
        for (index, shadow) in backward.shadows.iter().enumerate() {
            let (at, is_result) =
                (groups[shadow.group].0, backward.gradients[shadow.group] == Gradient::Shadow(index));
            let bytes = bytes(&call.tensors[at]);
            let buffer = homes[at]
                .take_if(|_| is_result)
                .map_or_else(|| Lent::new(call, bytes), |home| Ok(Lent::borrowed(home)))?;
            // SAFETY: both buffers have that many bytes.
            unsafe {
                match &shadow.zeroed {
                    None => call.copy(buffer.address, seed(at)?, bytes)?,
                    Some(zeroed) if evaluate(call, root, zeroed)?.as_bool() => {
                        call.zero(buffer.address, bytes)?
                    }
                    Some(_) => {}
                }
            }
            shadows.push(buffer);
        }
        let scratch = allocate(call, root, &backward.scratch)?;
        let find = |slot: Slot| match slot {
            Slot::Seed(tensor) => seed(root.tensors[tensor.index()]),
            Slot::Shadow(shadow, _) => Ok(shadows[shadow].address),
            Slot::Scratch(buffer) => Ok(scratch[buffer].address),
            Slot::Primal(_) | Slot::Saved(_) => residuals.find(slot),
        };
        for (step, built) in backward.steps.iter().zip(&reverse.built) {
            let own = step_call(call, root, step, &find)?;
            // SAFETY: the tensors are laid out as the step states.
            unsafe {
                let built = built.get().map_or_else(|| self.build(&own, step, built), Ok)?;
                own.launch_all(&built.executables[0], self.threads)?;
            }
        }
        for (&(at, is_written), gradient) in groups.iter().zip(&backward.gradients) {
            match (*gradient, &current[at]) {
                (Gradient::Shadow(shadow), Some(total)) if !is_written => {
                    let rows =
                        [&shadows[shadow], total].map(|buffer| flat(&call.tensors[at], buffer.address));
                    // SAFETY: only the shadow is written, which is this call's own.
                    unsafe { ADD.call(&call.with(rows, [])) }?;
                    current[at] = Some(std::mem::take(&mut shadows[shadow]));
                }
                (Gradient::Shadow(shadow), _) => current[at] = Some(std::mem::take(&mut shadows[shadow])),
                (Gradient::None, _) if is_written => current[at] = None,
                _ => {}
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Call::launch`].
    unsafe fn build<'b>(&self, call: &Call, step: &Step, place: &'b OnceLock<Built>) -> Result<&'b Built> {
        let _turn = COMPILING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(built) = place.get() {
            return Ok(built);
        }
        let root = Root {
            kernel: Arc::new((*step.kernel).clone().expanded()),
            whole: step.kernel.clone(),
            tensors: (0..call.tensors.len()).collect(),
            numbers: (0..call.numbers.len()).collect(),
        };
        let backend = Mode::from_environment()?.backend(call.device(), self.threads)?;
        let policy = Policy { configs: Vec::new(), name: root.kernel.name.clone(), ..self.policy(call)? };
        // SAFETY: the call is the step's.
        let built = unsafe { tuning::choose(&[root], call, backend, &policy, self.threads) }?;
        built.executables[0].keep_loaded();
        Ok(place.get_or_init(|| built))
    }
}

impl Residuals {
    fn find(&self, slot: Slot) -> Result<u64> {
        match slot {
            Slot::Primal(tensor) => Ok(self.primals[tensor.index()].address),
            Slot::Saved(buffer) => Ok(self.saved[buffer].address),
            _ => Err(Error::internal("a forward kernel takes a gradient")),
        }
    }
}

fn check_layout(at: usize, tensor: &TensorArgument, gradient: &TensorArgument) -> Result<()> {
    let sizes = Vec::from_iter(gradient.sizes.iter().map(|&size| size as usize));
    let row_major = View::dense::<u8>(0, sizes.iter().product(), &sizes, false)?.tensor.strides;
    let is_row_major = (0..sizes.len()).all(|dim| sizes[dim] <= 1 || gradient.strides[dim] == row_major[dim]);
    let (kind, fault) = match () {
        _ if gradient.device != tensor.device => (ErrorKind::DeviceMismatch, "is on another device".into()),
        _ if !tensor.dtype.is_float() => {
            (ErrorKind::NoDerivative, "is asked for, but only floats have one".into())
        }
        _ if gradient.dtype != tensor.dtype => {
            (ErrorKind::InvalidApiUsage, format!("must have its dtype, {}", tensor.dtype.name()))
        }
        _ if gradient.sizes != tensor.sizes => {
            (ErrorKind::ShapeMismatch, format!("must have its sizes, {:?}", tensor.sizes))
        }
        _ if !is_row_major && !sizes.contains(&0) => {
            (ErrorKind::Unsupported, "must be in row-major order".into())
        }
        _ => return Ok(()),
    };
    Err(Error::new(kind, format!("the gradient of tensor {at} {fault}")))
}

/// The arguments that these loops write.
fn written_by(roots: &[Root]) -> BTreeSet<usize> {
    let uses = roots.iter().flat_map(|root| root.tensors.iter().zip(tensor_uses(&root.kernel)));
    uses.filter(|(_, how)| how.writes).map(|(&at, _)| at).collect()
}

/// Of a tensor's gradient.
fn bytes(tensor: &TensorArgument) -> u64 {
    tensor.sizes.iter().product::<i64>() as u64 * u64::from(tensor.dtype.bytes())
}

/// A tensor's gradient at `address`, as one row.
fn flat(tensor: &TensorArgument, address: u64) -> TensorArgument {
    TensorArgument {
        address,
        sizes: vec![tensor.sizes.iter().product()].into(),
        strides: vec![1].into(),
        ..*tensor
    }
}

fn evaluate(call: &Call, root: &Root, expr: &Expr) -> Result<Number> {
    expr.evaluate(&Vec::from_iter(root.numbers.iter().map(|&at| call.numbers[at])))
}

fn allocate(call: &Call, root: &Root, buffers: &[Scratch]) -> Result<Vec<Lent>> {
    let numbers = |all: &[Expr]| {
        all.iter().map(|it| Ok(evaluate(call, root, it)?.as_int() as i64)).collect::<Result<_>>()
    };
    let one = |Scratch { dtype, sizes, strides, zeroed, tape_of, .. }: &Scratch| {
        let (sizes, strides) = (numbers(sizes)?, numbers(strides)?);
        let bytes =
            TensorArgument { address: 0, device: call.device(), dtype: *dtype, sizes, strides }.bytes().end;
        let buffer = Lent::new(call, bytes).map_err(|error| match tape_of {
            None => error,
            Some(location) => Error::new(
                ErrorKind::LimitExceeded,
                format!("the gradient of this loop needs a tape of {bytes} bytes"),
            )
            .remedy("Split the call into smaller ones, or carry less from turn to turn.")
            .at(location),
        })?;
        if evaluate(call, root, zeroed)?.as_bool() {
            // SAFETY: the bytes have just been lent.
            unsafe { call.zero(buffer.address, bytes) }?;
        }
        Ok(buffer)
    };
    buffers.iter().map(one).collect()
}

/// The arguments of a derived kernel, whose parameters state their own layouts.
fn step_call<'a>(
    call: &Call<'a>,
    root: &Root,
    step: &Step,
    find: &dyn Fn(Slot) -> Result<u64>,
) -> Result<Call<'a>> {
    let number = |(expr, param): (&Expr, &ir::ScalarParam)| Ok(evaluate(call, root, expr)?.cast(param.dtype));
    let numbers =
        step.scalars.iter().zip(step.kernel.scalars.values()).map(number).collect::<Result<Vec<_>>>()?;
    let bits = Vec::from_iter(numbers.iter().map(|number| number.bits()));
    let tensor = |(&slot, param): (&Slot, &ir::TensorParam)| {
        let [sizes, strides] =
            [&param.sizes, &param.strides].map(|all| all.iter().map(|it| it.at_launch(&bits)).collect());
        Ok(TensorArgument { address: find(slot)?, device: call.device(), dtype: param.dtype, sizes, strides })
    };
    Ok(call.with(
        step.tensors.iter().zip(step.kernel.tensors.values()).map(tensor).collect::<Result<Vec<_>>>()?,
        numbers,
    ))
}
