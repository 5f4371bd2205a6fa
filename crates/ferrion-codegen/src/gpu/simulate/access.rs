//! Loads, stores, atomics and `cp.async`, and the checked accesses that all statements are built on.

use super::code::{Load, Reg};
use super::ranks::{Launch, Proxy};
use super::shadow::{Access, Hazard, Kind, PENDING, Record, Unit};
use super::warp::{ALL, Lanes, Warp, lanes_of};
use super::{Machine, Outcome, SHARED_BASE, require};
use crate::gpu::thread::Space;
use ferrion_ir::{AtomicOp, DType, MemoryOrder, Number, Span, Tensor, lanes};

/// Up to 16 bytes, the first lowest.
pub(super) type Data = u128;

fn low_bytes(data: Data, bytes: u32) -> Data {
    data & Data::MAX >> (128 - 8 * bytes)
}

pub(super) struct PendingCopy {
    lane: usize,
    group: u32,
    address: u64,
    bytes: u32,
}

/// A place in global memory.
#[derive(Clone, Copy)]
pub(super) struct Pointer {
    pub address: u64,
    pub tensor: Option<Tensor>,
}

fn pointer(warp: &Warp, reg: Reg, lane: usize) -> Outcome<Pointer> {
    Ok(Pointer { address: warp.read(reg, 1 << lane)?[lane], tensor: warp.register(reg)?.tensor })
}

fn read_span(span: Span, offset: u64, bytes: u32) -> Data {
    let word = |at| Data::from(span.read(offset + at, bytes.min(8)).expect("the bounds are checked"));
    if bytes > 8 { word(0) | word(8) << 64 } else { word(0) }
}

/// Checked accesses.
impl<'a> Machine<'a> {
    /// `thread 5 (line 7)` and `reads`, say.
    fn describe(&self, record: &Record) -> (String, &'static str) {
        let thread = (record.first + record.lanes.trailing_zeros()) % self.compiled.threads;
        let who = match record.unit {
            Unit::Thread => format!("thread {thread}"),
            Unit::AsyncCopy => format!("a cp.async of thread {thread}"),
            Unit::Wgmma => "a wgmma".into(),
            Unit::Tma => "a TMA copy".into(),
        };
        (who + &self.line(record.loc), record.kind.verb())
    }

    #[cold]
    fn report(&self, problem: &str, access: &Access, place: &str) -> String {
        let (who, what) = self.describe(&access.record);
        format!("{problem}: {who} {what} {place}")
    }

    #[cold]
    fn report_hazard(&self, hazard: Hazard, access: &Access, place: &str) -> String {
        let (problem, earlier, lack) = match hazard {
            Hazard::Unwritten => return self.report("unwritten memory", access, place),
            Hazard::Race(earlier) => ("race", earlier, "nothing makes it wait"),
            Hazard::Unfenced(earlier) => ("missing proxy fence", earlier, "no fence lies between"),
        };
        let (who, what) = self.describe(&earlier);
        format!("{} after {who} {what} it, and {lack}", self.report(problem, access, place))
    }

    /// Checks and records an access to the shared memory of the cluster's `block`. A write gives `data`.
    /// It returns what was there.
    pub(super) fn shared(
        &mut self,
        block: usize,
        address: u64,
        bytes: u32,
        mut access: Access,
        data: Data,
    ) -> Outcome<Data> {
        let offset = address.wrapping_sub(SHARED_BASE);
        let place = || format!("{bytes} bytes of shared memory at offset {}", offset as i64);
        if offset.saturating_add(bytes.into()) > self.compiled.shared_bytes.into() {
            return Err(self.report(
                "out of bounds",
                &access,
                &format!("{}, of {}", place(), self.compiled.shared_bytes),
            ));
        }
        if offset & u64::from(bytes - 1) != 0 {
            return Err(self.report("misaligned", &access, &place()));
        }
        let (block, start) = (&mut self.blocks[block], offset as usize);
        let granule = block.shared[start / 16 * 16..].first_chunk().expect("it holds whole granules");
        let old = low_bytes(Data::from_le_bytes(*granule) >> (start % 16 * 8), bytes);
        if access.record.kind == Kind::Write {
            access.repeats = old == data && access.record.unit != Unit::Tma;
            block.shared[start..start + bytes as usize]
                .copy_from_slice(&data.to_le_bytes()[..bytes as usize]);
        }
        match block.shared_shadow[start / 16].access(offset, bytes, &access) {
            Ok(()) => Ok(old),
            Err(hazard) => Err(self.report_hazard(hazard, &access, &place())),
        }
    }

    fn place(&self, at: Pointer, bytes: u32) -> String {
        let Some(tensor) = at.tensor else { return format!("{bytes} bytes at {:#x}", at.address) };
        let (span, name) = (self.memory.span(tensor), &self.compiled.program.tensors[tensor].name);
        let offset = at.address.wrapping_sub(span.address()) as i64;
        format!("{bytes} bytes at offset {offset} of `{name}`, which has {},", span.bytes())
    }

    /// The span and the offset of an access to global memory, if it is in bounds and aligned.
    fn locate(&self, at: Pointer, bytes: u32, access: &Access) -> Outcome<(Span<'a>, u64)> {
        let span = match at.tensor {
            Some(tensor) => Some(self.memory.span(tensor)),
            None => self.memory.span_at(at.address, bytes.into()),
        };
        let found = span.map(|span| (span, at.address.wrapping_sub(span.address())));
        let problem = match found.filter(|&(span, offset)| span.holds(offset, bytes.into())) {
            Some(found) if at.address & u64::from(bytes - 1) == 0 => return Ok(found),
            Some(_) => "misaligned",
            None => "out of bounds",
        };
        Err(self.report(problem, access, self.place(at, bytes).trim_end_matches(',')))
    }

    fn record_global(&mut self, block: usize, at: Pointer, bytes: u32, access: Access) -> Outcome {
        if access.record.kind != Kind::Read {
            self.note_use(at, false)?;
        }
        let granule = self.blocks[block].global_shadow.entry(at.address / 16).or_default();
        let outcome = granule.access(at.address, bytes, &Access { is_global: true, ..access });
        outcome.map_err(|hazard| self.report_hazard(hazard, &access, &self.place(at, bytes)))
    }

    fn note_use(&mut self, at: Pointer, as_read_only: bool) -> Outcome {
        let Some(tensor) = at.tensor else { return Ok(()) };
        let uses = &mut self.uses[tensor];
        uses.written |= !as_read_only;
        uses.taken_as_read_only |= as_read_only;
        let name = &self.compiled.program.tensors[tensor].name;
        require!(
            !(uses.written && uses.taken_as_read_only),
            "`{name}` is written, and also read as read-only"
        );
        Ok(())
    }

    /// As [`Machine::shared`], for global memory.
    pub(super) fn global(
        &mut self,
        block: usize,
        at: Pointer,
        bytes: u32,
        access: Access,
        data: Data,
    ) -> Outcome<Data> {
        let (span, offset) = self.locate(at, bytes, &access)?;
        let mut old = read_span(span, offset, bytes);
        let mut is_held = false;
        if let Some(launch) = &self.launch {
            old = Launch::found(&self.delayed, at.address, bytes, old);
            is_held = launch.hold(&mut self.delayed, at.address, bytes, &access, data);
        }
        self.record_global(block, at, bytes, Access { repeats: old == data, ..access })?;
        if access.record.kind == Kind::Write && !is_held {
            for word in (0..bytes).step_by(8) {
                span.write(offset + u64::from(word), bytes.min(8), (data >> (8 * word)) as u64);
            }
        }
        Ok(old)
    }

    /// A `multimem` access: the sum of every rank's elements of `dtype`, or a store to all.
    fn multicast(
        &mut self,
        block: usize,
        at: Pointer,
        bytes: u32,
        dtype: DType,
        access: Access,
        data: Data,
    ) -> Outcome<Data> {
        require!(bytes >= 4, "a multimem access cannot move {bytes} bytes");
        self.locate(at, bytes, &access)?;
        let members = self.launch.as_ref().and_then(|launch| launch.members(at.address));
        let (members, access) = (
            members.ok_or("a multimem access to an ordinary address")?,
            Access { proxy: Proxy::Alias, ..access },
        );
        let mut sums = vec![0f32; (bytes / dtype.bytes()) as usize];
        for address in members {
            let found = self.global(block, Pointer { address, tensor: None }, bytes, access, data)?;
            for (sum, part) in sums.iter_mut().zip(0..) {
                let bits = low_bytes(found >> (part * dtype.bits()), dtype.bytes()) as u64;
                *sum += f32::from_bits(Number::from_bits(dtype, bits).cast(DType::F32).bits() as u32);
            }
        }
        let rounded = |sum: &f32| Number::from_bits(DType::F32, sum.to_bits().into()).cast(dtype).bits();
        Ok(sums.iter().rev().fold(0, |data, sum| data << dtype.bits() | Data::from(rounded(sum))))
    }

    /// One lane's load or store in any space.
    fn transfer(
        &mut self,
        warp: &Warp,
        space: Space,
        at: Pointer,
        bytes: u32,
        access: Access,
        data: Data,
    ) -> Outcome<Data> {
        match space {
            Space::Shared => self.shared(warp.block, at.address, bytes, access, data),
            Space::Global => self.global(warp.block, at, bytes, access, data),
            Space::Cluster => {
                require!(access.record.kind == Kind::Write, "a load from every block of the cluster");
                (0..self.blocks.len())
                    .try_fold(0, |_, block| self.shared(block, at.address, bytes, access, data))
            }
            Space::Peer(rank) => {
                require!(access.record.kind == Kind::Write, "a load from another block");
                require!((rank as usize) < self.blocks.len(), "the cluster has no block {rank}");
                self.shared(rank as usize, at.address, bytes, access, data)
            }
            Space::ReadOnly => {
                require!(access.record.kind == Kind::Read, "a store to read-only memory");
                self.note_use(at, true)?;
                let (span, offset) = self.locate(at, bytes, &access)?;
                if let Some(launch) = &self.launch {
                    launch.hold(
                        &mut self.delayed,
                        at.address,
                        bytes,
                        &Access { proxy: Proxy::ReadOnly, ..access },
                        0,
                    );
                }
                Ok(read_span(span, offset, bytes))
            }
            Space::Multicast(dtype) => self.multicast(warp.block, at, bytes, dtype, access, data),
        }
    }
}

fn vector_bytes(dtype: DType, count: usize) -> Outcome<u32> {
    let bytes = dtype.bytes() * count as u32;
    let exists = bytes.is_power_of_two() && bytes <= 16 && (count == 1 || dtype.bytes() >= 4);
    require!(exists, "no access moves {count} registers of {dtype}");
    Ok(bytes)
}

/// The statements.
impl Machine<'_> {
    pub(super) fn load(&mut self, warp: &mut Warp, load: &Load) -> Outcome {
        let bytes = vector_bytes(load.dtype, load.count as usize)?;
        let mut loaded = [0; 32];
        for lane in lanes_of(warp.holding(load.predicate)?) {
            let access = Access::by(warp, lane, Kind::Read, self.loc);
            loaded[lane] =
                self.transfer(warp, load.space, pointer(warp, load.address, lane)?, bytes, access, 0)?;
        }
        (0..load.count).try_for_each(|part| {
            let mut values =
                loaded.map(|data| low_bytes(data >> (part * load.dtype.bits()), load.dtype.bytes()) as u64);
            lanes::extend(load.dtype, &mut values);
            warp.write(load.into + part, &values, ALL)
        })
    }

    pub(super) fn store(&mut self, warp: &Warp, space: Space, dtype: DType, arguments: &[Reg]) -> Outcome {
        let (address, on, values) = (arguments[0], warp.holding(arguments[1])?, &arguments[2..]);
        let bytes = vector_bytes(dtype, values.len())?;
        let values: Vec<&Lanes> = values.iter().map(|&value| warp.read(value, on)).collect::<Outcome<_>>()?;
        for lane in lanes_of(on) {
            let parts = values.iter().rev().map(|value| low_bytes(value[lane].into(), dtype.bytes()));
            let data = parts.fold(0, |data, part| data << dtype.bits() | part);
            let access = Access::by(warp, lane, Kind::Write, self.loc);
            self.transfer(warp, space, pointer(warp, address, lane)?, bytes, access, data)?;
        }
        Ok(())
    }

    pub(super) fn atomic(
        &mut self,
        warp: &mut Warp,
        how: (AtomicOp, MemoryOrder, bool),
        dtype: DType,
        arguments: &[Reg],
        into: Reg,
    ) -> Outcome {
        let mut olds = Lanes::default();
        for lane in lanes_of(warp.active) {
            let number =
                |&reg: &Reg| warp.read(reg, warp.active).map(|lanes| Number::from_bits(dtype, lanes[lane]));
            let (value, expected) = (number(&arguments[1])?, arguments.get(2).map(number).transpose()?);
            let at = pointer(warp, arguments[0], lane)?;
            olds[lane] = self.update(warp, lane, at, how, value, expected)?.bits();
        }
        warp.write(into, &olds, ALL)
    }

    pub(super) fn add_vector(&mut self, warp: &mut Warp, dtype: DType, arguments: &[Reg]) -> Outcome {
        let bytes = dtype.bytes() * (arguments.len() as u32 - 1);
        require!(matches!(bytes, 4 | 8 | 16), "no atomic adds {bytes} bytes");
        for lane in lanes_of(warp.active) {
            let mut at = pointer(warp, arguments[0], lane)?;
            self.locate(at, bytes, &Access::by(warp, lane, Kind::Atomic, self.loc))?;
            for &value in &arguments[1..] {
                let value = Number::from_bits(dtype, warp.read(value, warp.active)?[lane]);
                self.update(warp, lane, at, (AtomicOp::Add, MemoryOrder::Relaxed, false), value, None)?;
                at.address += u64::from(dtype.bytes());
            }
        }
        Ok(())
    }

    /// One lane's atomic change of one element, by an operation, its order and whether its result is read. It
    /// returns what was there.
    fn update(
        &mut self,
        warp: &mut Warp,
        lane: usize,
        at: Pointer,
        how: (AtomicOp, MemoryOrder, bool),
        value: Number,
        expected: Option<Number>,
    ) -> Outcome<Number> {
        let (access, dtype) = (Access::by(warp, lane, Kind::Atomic, self.loc), value.dtype());
        let (span, offset) = self.locate(at, dtype.bytes(), &access)?;
        self.record_global(warp.block, at, dtype.bytes(), access)?;
        let change = |old| lanes::atomic(how.0, old, value, expected);
        let update = || {
            span.update(offset, dtype, change).map(|old| [old, change(old)]).expect("the bounds are checked")
        };
        match &mut self.launch {
            Some(launch) => launch.atomic(&mut self.delayed, (warp, lane, self.loc), at.address, how, update),
            None => Ok(update()[0]),
        }
    }

    pub(super) fn async_copy(&mut self, warp: &mut Warp, bytes: u32, arguments: &[Reg]) -> Outcome {
        require!(matches!(bytes, 4 | 8 | 16), "cp.async cannot copy {bytes} bytes");
        let on = warp.holding(arguments[2])?;
        for lane in lanes_of(warp.active) {
            let mut access = Access::by(warp, lane, Kind::Read, self.loc);
            access.record.unit = Unit::AsyncCopy;
            let data = match on >> lane & 1 {
                1 => self.global(warp.block, pointer(warp, arguments[1], lane)?, bytes, access, 0)?,
                _ => 0,
            };
            (access.record.kind, access.record.time) = (Kind::Write, PENDING);
            let address = warp.read(arguments[0], warp.active)?[lane];
            self.shared(warp.block, address, bytes, access, data)?;
            warp.copies.push(PendingCopy { lane, group: warp.copy_groups[lane], address, bytes });
        }
        Ok(())
    }

    pub(super) fn async_wait(&mut self, warp: &mut Warp, pending: u32) {
        let mut copies = std::mem::take(&mut warp.copies);
        copies.retain(|&PendingCopy { lane, group, address, bytes }| {
            let is_done = warp.active >> lane & 1 == 1 && group + pending < warp.copy_groups[lane];
            if is_done {
                let granule = (address - SHARED_BASE) as usize / 16;
                self.blocks[warp.block].shared_shadow[granule].complete(address, bytes, warp, lane);
            }
            !is_done
        });
        warp.copies = copies;
    }
}
