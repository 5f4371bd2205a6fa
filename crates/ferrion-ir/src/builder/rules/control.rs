//! Loops and branches, and the values that they carry and merge.

use super::masks::Mask;
use super::promote::{category, fits_in};
use crate::builder::{Block, Builder, MAX_NESTING, Operand, Scope};
use crate::{
    BinaryOp, DType, Definition, Error, ErrorKind, Op, PrintPart, Region, Result, Type, Value, ValueData,
};

/// What an open region is part of.
pub(crate) enum Construct {
    Body,
    For { range: [Value; 3], carried: Vec<Carried> },
    WhileCondition { carried: Vec<Carried> },
    WhileBody { carried: Vec<Carried>, condition: Region },
    Then { condition: Value },
    Else { condition: Value, then: Region },
    Combine,
}

#[derive(Clone, Copy)]
pub(crate) struct Carried {
    /// As the user gave it.
    initial: Operand,
    value: Value,
}

fn unbalanced() -> Error {
    Error::internal("loops and branches were not closed in the order in which they were opened")
}

impl Builder {
    pub(crate) fn open(&mut self, construct: Construct, params: Vec<Type>) -> Result<Vec<Value>> {
        if self.scopes.len() > MAX_NESTING {
            let cause = format!("loops and branches nest more than {MAX_NESTING} deep");
            let remedy = "Flatten them; `torch.where` can replace a chain of `elif`.";
            return Err(self.error(ErrorKind::LimitExceeded, cause, remedy));
        }
        let (region, params) = self.new_region(params);
        self.scopes.push(Scope { region, construct, loc: self.loc });
        Ok(params)
    }

    pub(crate) fn close(&mut self, yields: Vec<Value>) -> Result<Scope> {
        for &value in &yields {
            self.reach(value);
        }
        let scope = (self.scopes.len() > 1).then(|| self.scopes.pop()).flatten().ok_or_else(unbalanced)?;
        self.kernel.regions[scope.region].yields = yields;
        Ok(scope)
    }

    fn construct(&self) -> &Construct {
        &self.scopes[self.scopes.len() - 1].construct
    }

    fn carry(&mut self, operands: &[Operand]) -> Vec<Carried> {
        let carry = |&initial: &Operand| {
            // Nothing bounds a Python int that grows from turn to turn.
            let grows = initial.block().is_none() && self.dtype(initial) == DType::I32;
            Carried {
                initial,
                value: self.convert(initial, if grows { DType::I64 } else { self.dtype(initial) }),
            }
        };
        operands.iter().map(carry).collect()
    }

    /// Opens a region that takes `leading` and the carried values. Gives its first parameter and the latter.
    fn open_loop(
        &mut self,
        construct: Construct,
        leading: Option<Type>,
        carried: &[Carried],
    ) -> Result<(Option<Value>, Vec<Operand>)> {
        let types = leading.into_iter().chain(carried.iter().map(|carried| self.type_of(carried.value)));
        let params = self.open(construct, types.collect())?;
        let inside = carried.iter().zip(&params[params.len() - carried.len()..]).map(|(carried, &value)| {
            self.kernel.values[value].name = self.kernel.values[carried.value].name.clone();
            carried.initial.block().map_or(Operand::Scalar(value), |block| Block { value, ..block }.into())
        });
        Ok((params.first().copied(), inside.collect()))
    }

    /// Opens a loop over Python's `range`. Gives the index, and the carried values in the body.
    pub fn begin_grid_loop(
        &mut self,
        begin: Operand,
        end: Operand,
        step: Operand,
        carried: &[Operand],
    ) -> Result<(Operand, Vec<Operand>)> {
        let bounds = [self.loop_bound(begin)?, self.loop_bound(end)?, self.loop_bound(step)?];
        self.check_step(bounds[2])?;
        let dtype = self.position_dtype(&bounds);
        let range = bounds.map(|bound| self.convert(bound, dtype));
        let carried = self.carry(carried);
        let construct = Construct::For { range, carried: carried.clone() };
        let (index, inside) = self.open_loop(construct, Some(Type::scalar(dtype)), &carried)?;
        let index = index.ok_or_else(unbalanced)?;
        self.loops.insert(index, bounds);
        Ok((Operand::Scalar(index), inside))
    }

    /// Runs `body` `count` times, on the turn and on values that it replaces. All get the widest one's axes.
    pub(crate) fn repeat<const N: usize>(
        &mut self,
        count: Value,
        state: [Value; N],
        body: impl FnOnce(&mut Self, Value, [Value; N]) -> [Value; N],
    ) -> [Value; N] {
        let (turn, inside) = self.begin_repeat(count, state);
        let successors = body(self, turn, inside);
        self.end_repeat(successors)
    }

    /// Such a loop is no part of the user's nesting, and its types hold by construction.
    pub(crate) fn begin_repeat<const N: usize>(
        &mut self,
        count: Value,
        state: [Value; N],
    ) -> (Value, [Value; N]) {
        let (state, _) = self.alike(state);
        let dtype = self.dtype_of(count);
        let range = [self.int(dtype, 0), count, self.int(dtype, 1)];
        let types = std::iter::once(count).chain(state).map(|value| self.type_of(value)).collect();
        let (region, params) = self.new_region(types);
        let carried = state.map(|value| Carried { initial: Block::from(value).into(), value }).to_vec();
        self.scopes.push(Scope { region, construct: Construct::For { range, carried }, loc: self.loc });
        (params[0], std::array::from_fn(|at| params[at + 1]))
    }

    pub(crate) fn end_repeat<const N: usize>(&mut self, successors: [Value; N]) -> [Value; N] {
        match self.end_loop(&successors.map(|value| Block::from(value).into()), &[]) {
            Ok(results) => std::array::from_fn(|at| results[at].value().unwrap_or(successors[at])),
            Err(error) => {
                self.fault.get_or_insert(error);
                successors
            }
        }
    }

    /// Opens the condition of a `while` loop, and gives the carried values in it.
    pub fn begin_while(&mut self, carried: &[Operand]) -> Result<Vec<Operand>> {
        let carried = self.carry(carried);
        Ok(self.open_loop(Construct::WhileCondition { carried: carried.clone() }, None, &carried)?.1)
    }

    /// Closes the condition and opens the body, and gives the carried values in it.
    pub fn begin_while_body(&mut self, condition: Operand) -> Result<Vec<Operand>> {
        let condition = self.condition(condition)?;
        let scope = self.close(vec![condition])?;
        let Construct::WhileCondition { carried } = scope.construct else { return Err(unbalanced()) };
        self.loc = scope.loc;
        let construct = Construct::WhileBody { carried: carried.clone(), condition: scope.region };
        Ok(self.open_loop(construct, None, &carried)?.1)
    }

    /// How many turns each open `while` loop has made.
    pub(crate) fn while_turns(&mut self) -> Vec<Value> {
        let is_while = |it: &Scope| {
            matches!(it.construct, Construct::WhileCondition { .. } | Construct::WhileBody { .. })
        };
        let depths: Vec<usize> =
            (0..self.scopes.len()).filter(|&depth| is_while(&self.scopes[depth])).collect();
        depths.into_iter().map(|depth| self.turn(depth, self.scopes[depth].region)).collect()
    }

    /// It joins the region's parameters when the loop is closed.
    fn turn(&mut self, depth: usize, region: Region) -> Value {
        let data =
            ValueData { ty: Type::scalar(DType::I64), definition: Definition::Param(region, 0), name: None };
        let turn = *self.turns.entry(region).or_insert_with(|| self.kernel.values.push(data));
        self.homes[turn] = Some((depth, region));
        turn
    }

    /// If the innermost loop is a `while` whose turns were asked for, what its count starts at and becomes.
    fn count_turns(&mut self) -> Option<[Value; 2]> {
        let (&Construct::WhileBody { condition, .. }, depth) = (self.construct(), self.scopes.len() - 1)
        else {
            return None;
        };
        let regions = [condition, self.scopes[depth].region];
        regions.iter().any(|region| self.turns.contains_key(region)).then_some(())?;
        let ([_, turn], [zero, one]) =
            (regions.map(|it| self.turn(depth, it)), [0, 1].map(|it| self.int(DType::I64, it)));
        Some([zero, self.binary(BinaryOp::Add, turn, one)])
    }

    /// Has the innermost loop carry one more value, which its body has made and which starts as zeros. Gives
    /// its successor: `made` in a turn that `is_running`, and else what it was. That is how a result leaves a loop.
    pub fn carry_out(&mut self, made: Operand, is_running: Operand) -> Result<Operand> {
        let (value, is_running) = (self.convert(made, self.dtype(made)), self.condition(is_running)?);
        let ty = self.type_of(value);
        let like =
            |value| made.block().map_or(Operand::Scalar(value), |block| Block { value, ..block }.into());
        let mut scope =
            (self.scopes.len() > 1).then(|| self.scopes.pop()).flatten().ok_or_else(unbalanced)?;
        let zero = self.int(ty.dtype, 0);
        let zeros = self.splat(zero, &ty.axes);
        let (carried, regions) = match &mut scope.construct {
            Construct::For { carried, .. } => (carried, vec![scope.region]),
            Construct::WhileBody { carried, condition } => (carried, vec![*condition, scope.region]),
            _ => return Err(unbalanced()),
        };
        carried.push(Carried { initial: like(zeros), value: zeros });
        let mut old = zeros;
        for region in regions {
            let definition = Definition::Param(region, self.kernel.regions[region].params.len());
            old = self.kernel.values.push(ValueData { ty: ty.clone(), definition, name: None });
            self.kernel.regions[region].params.push(old);
            self.homes[old] = Some((self.scopes.len(), region));
        }
        self.scopes.push(scope);
        Ok(like(self.choose(is_running, value, old)))
    }

    /// Closes the innermost loop, and gives the last carried values. `names` are theirs, for errors.
    pub fn end_loop(&mut self, successors: &[Operand], names: &[String]) -> Result<Vec<Operand>> {
        let (Construct::For { carried, .. } | Construct::WhileBody { carried, .. }) = self.construct() else {
            return Err(unbalanced());
        };
        let carried = Some(carried.clone()).filter(|c| c.len() == successors.len()).ok_or_else(unbalanced)?;
        let params = self.kernel.regions[self.scopes[self.scopes.len() - 1].region].params.clone();
        let params = &params[params.len() - carried.len()..];
        let changed: Vec<usize> = (0..carried.len())
            .filter(|&at| {
                successors[at].value() != Some(params[at]) && !identical(successors[at], carried[at].initial)
            })
            .collect();
        let mut yields = Vec::new();
        for &at in &changed {
            let next = self.successor(carried[at], successors[at], &label(names, at))?;
            yields.push(Block { value: self.where_valid(next, params[at]), ..next });
        }

        let count = self.count_turns();
        let scope =
            self.close(yields.iter().map(|block| block.value).chain(count.map(|it| it[1])).collect())?;
        self.loc = scope.loc;
        self.prune(scope.region, &carried, &changed);
        let inits: Vec<Value> =
            changed.iter().map(|&at| carried[at].value).chain(count.map(|it| it[0])).collect();
        let types = inits.iter().map(|&init| self.type_of(init)).collect();
        let op = match scope.construct {
            Construct::For { range: [begin, end, step], .. } => {
                Op::For { begin, end, step, inits, body: scope.region }
            }
            Construct::WhileBody { condition, .. } => {
                self.prune(condition, &carried, &changed);
                Op::While { inits, condition, body: scope.region }
            }
            _ => return Err(unbalanced()),
        };

        let mut results: Vec<Operand> = carried.iter().map(|carried| carried.initial).collect();
        for ((&at, value), last) in changed.iter().zip(self.append(op, types)).zip(yields) {
            results[at] = match (carried[at].initial, successors[at]) {
                (Operand::Block(initial), _) => self.carried_out(value, initial, last).into(),
                (_, Operand::Block(block)) => self.to(Operand::Scalar(value), self.dtype(block)).into(),
                _ => Operand::Scalar(value),
            };
        }
        Ok(results)
    }

    /// Removes the parameters of the carried values that the loop leaves unchanged.
    fn prune(&mut self, region: Region, carried: &[Carried], changed: &[usize]) {
        let mut params = std::mem::take(&mut self.kernel.regions[region].params);
        for (at, param) in params.split_off(params.len() - carried.len()).into_iter().enumerate() {
            if changed.contains(&at) {
                self.kernel.values[param].definition = Definition::Param(region, params.len());
                params.push(param);
            } else {
                self.replaced.insert(param, carried[at].value);
            }
        }
        if let Some(&turn) = self.turns.get(&region) {
            self.kernel.values[turn].definition = Definition::Param(region, params.len());
            params.push(turn);
        }
        self.kernel.regions[region].params = params;
    }

    /// `next` with the type of the carried value that it follows.
    fn successor(&mut self, carried: Carried, next: Operand, name: &str) -> Result<Block> {
        let ty = self.type_of(carried.value);
        let dtype = self.dtype(next);
        let holds_it = match (carried.initial.block(), next.block()) {
            (Some(_), Some(_)) => dtype == ty.dtype,
            (Some(_), None) => category(dtype) <= category(ty.dtype),
            (None, _) if dtype.is_float() => ty.dtype.is_float() && dtype.bytes() <= ty.dtype.bytes(),
            (None, None) => category(dtype) <= category(ty.dtype),
            (None, Some(_)) => fits_in(dtype, ty.dtype),
        };
        self.conform(next, &ty).filter(|_| holds_it).ok_or_else(|| {
            let (before, after) = (self.describe_operand(carried.initial), self.describe_operand(next));
            let remedy = "Start it with its final dtype and shape, as in `hl.zeros([tile], dtype=torch.float32)`, \
                          or convert it with `.to` in the loop.";
            let cause = format!("{name} is {before} before the loop and {after} in it");
            self.error(ErrorKind::ControlFlowTensorMismatch, cause, remedy)
        })
    }

    /// `operand` as a value of type `ty`, if it is weak or has those axes.
    fn conform(&mut self, operand: Operand, ty: &Type) -> Option<Block> {
        let operand = match operand {
            Operand::Block(block) => self.extend(block, &ty.axes).ok()?.into(),
            weak => weak,
        };
        let axes = self.axes(operand);
        let mut same = |(&a, &b)| self.is_unit(a) && self.is_unit(b) || self.unify(a, b).is_some();
        let agree = axes.len() == ty.rank() && axes.iter().zip(&ty.axes).all(&mut same);
        (agree || operand.block().is_none()).then(|| {
            let block = self.to(operand, ty.dtype);
            self.spread_block(block, &(0..axes.len()).collect::<Vec<_>>(), &ty.axes)
        })
    }

    fn describe_operand(&self, operand: Operand) -> String {
        match operand {
            Operand::Block(_) => format!("{}{}", self.dtype(operand), self.describe(&self.axes(operand))),
            _ => ["a bool", "an int", "a float"][usize::from(category(self.dtype(operand)))].into(),
        }
    }

    fn condition(&mut self, operand: Operand) -> Result<Value> {
        let truth = self.truth(operand)?;
        Ok(self.convert(truth, DType::Bool))
    }

    pub fn begin_if(&mut self, condition: Operand) -> Result<()> {
        let condition = self.condition(condition)?;
        self.open(Construct::Then { condition }, Vec::new()).map(drop)
    }

    /// Every `begin_if` needs one, even if the arm stays empty.
    pub fn begin_else(&mut self) -> Result<()> {
        let scope = self.close(Vec::new())?;
        let Construct::Then { condition } = scope.construct else { return Err(unbalanced()) };
        self.loc = scope.loc;
        self.open(Construct::Else { condition, then: scope.region }, Vec::new()).map(drop)
    }

    /// Merges the values that the two arms left, pair by pair. `names` are theirs, for errors.
    pub fn end_if(
        &mut self,
        then: &[Operand],
        otherwise: &[Operand],
        names: &[String],
    ) -> Result<Vec<Operand>> {
        let scope = self.close(Vec::new())?;
        let Construct::Else { condition, then: then_region } = scope.construct else {
            return Err(unbalanced());
        };
        if then.len() != otherwise.len() {
            return Err(unbalanced());
        }
        self.loc = scope.loc;
        let differing: Vec<usize> =
            (0..then.len()).filter(|&at| !identical(then[at], otherwise[at])).collect();
        let types: Vec<Type> =
            differing.iter().map(|&at| self.merged_type(then[at], otherwise[at])).collect();

        // A wide quotient keeps its digits through the branch, as one more value.
        let is_wide = |operand: Operand| operand.value().is_some_and(|it| self.unrounded.contains_key(&it));
        let wide: Vec<usize> = (0..differing.len())
            .filter(|&n| is_wide(then[differing[n]]) || is_wide(otherwise[differing[n]]))
            .collect();

        let regions = [then_region, scope.region];
        let mut arms = [Vec::new(), Vec::new()];
        for ((region, operands), blocks) in regions.into_iter().zip([then, otherwise]).zip(&mut arms) {
            self.reenter(region, condition);
            for (&at, ty) in differing.iter().zip(&types) {
                let agrees = operands[at].block().is_none() || self.dtype(operands[at]) == ty.dtype;
                let block = self.conform(operands[at], ty).filter(|_| agrees);
                let block =
                    block.ok_or_else(|| self.arms_differ(then[at], otherwise[at], &label(names, at)))?;
                blocks.push((block.value, self.conjunction(&self.padding(block), &ty.axes)));
            }
            for &n in &wide {
                let digits = self.cast(blocks[n].0, DType::F32);
                blocks.push((digits, None));
            }
            self.close(Vec::new())?;
        }

        let mut results = then.to_vec();
        let joined = self.join_arms(condition, regions, &arms)?;
        for (&n, digits) in wide.iter().zip(&joined[differing.len()..]) {
            self.unrounded.insert(joined[n].value, digits.value);
        }
        for (&at, block) in differing.iter().zip(joined) {
            let weak = then[at].block().or(otherwise[at].block()).is_none();
            results[at] = if weak { Operand::Scalar(block.value) } else { block.into() };
        }
        Ok(results)
    }

    fn reenter(&mut self, region: Region, condition: Value) {
        self.scopes.push(Scope { region, construct: Construct::Then { condition }, loc: self.loc });
    }

    /// Each arm gives values, some with a mask. Where either arm has a mask, it is merged too.
    fn join_arms(
        &mut self,
        condition: Value,
        regions: [Region; 2],
        arms: &[Vec<(Value, Option<Value>)>; 2],
    ) -> Result<Vec<Block>> {
        let count = arms[0].len();
        let masked: Vec<usize> =
            (0..count).filter(|&at| arms.iter().any(|arm| arm[at].1.is_some())).collect();
        let mut types = Vec::new();
        for (region, arm) in regions.into_iter().zip(arms) {
            self.reenter(region, condition);
            let mut yields: Vec<Value> = arm.iter().map(|&(value, _)| value).collect();
            for (value, mask) in masked.iter().map(|&at| arm[at]) {
                let mask = mask.unwrap_or_else(|| self.int(DType::Bool, 1));
                yields.push(self.splat(mask, &self.axes_of(value)));
            }
            types = yields.iter().map(|&value| self.type_of(value)).collect();
            self.close(yields)?;
        }
        let values = self.append(Op::If { condition, then: regions[0], otherwise: regions[1] }, types);
        let mut blocks: Vec<Block> = values[..count].iter().map(|&value| value.into()).collect();
        for (&at, &mask) in masked.iter().zip(&values[count..]) {
            blocks[at] = self.padded(values[at], [Mask::whole(mask, self.rank(blocks[at]))]);
        }
        Ok(blocks)
    }

    fn merged_type(&self, a: Operand, b: Operand) -> Type {
        match a.block().or(b.block()) {
            Some(block) => self.type_of(block.value).with_dtype(self.result_dtype(&[a, b])),
            None => Type::scalar(self.weak_dtype(&[a, b])),
        }
    }

    fn arms_differ(&self, a: Operand, b: Operand, name: &str) -> Error {
        let (a, b) = (self.describe_operand(a), self.describe_operand(b));
        let cause = format!("{name} is {a} after one arm of the `if` and {b} after the other");
        self.error(ErrorKind::ControlFlowTensorMismatch, cause, "Give it one dtype and shape in both arms.")
    }

    /// Python's `assert`: fails the launch unless `condition` holds in all its valid lanes.
    pub fn require(&mut self, condition: Operand, message: String) {
        let holds = self.to(condition, DType::Bool);
        let valid = self.valid_lanes(holds);
        let unless = |valid| self.formula([holds.value, valid], |[holds, valid]| holds | !valid);
        let condition = valid.map_or(holds.value, unless);
        self.append(Op::Assert { condition, kind: ErrorKind::AssertionFailed, message }, Vec::new());
    }

    /// Prints one line per program.
    pub fn print(&mut self, parts: Vec<Printed>) {
        let part = |part| match part {
            Printed::Text(text) => PrintPart::Text(text),
            Printed::Value(operand) => PrintPart::Value(self.convert(operand, self.dtype(operand))),
        };
        let parts = parts.into_iter().map(part).collect();
        self.append(Op::Print(parts), Vec::new());
    }
}

/// A part of a printed line.
#[derive(Clone, Debug)]
pub enum Printed {
    Text(String),
    Value(Operand),
}

/// As `==`, but `0.0` is not `-0.0`.
fn identical(a: Operand, b: Operand) -> bool {
    match (a, b) {
        (Operand::Float(a), Operand::Float(b)) => a.to_bits() == b.to_bits(),
        _ => a == b,
    }
}

fn label(names: &[String], at: usize) -> String {
    names.get(at).map_or("a value".into(), |name| format!("`{name}`"))
}
