//! The tensors of a launch, as the interpreter and the simulator see them: spans of raw memory that may
//! overlap. Every access is checked against its span. All of their `unsafe` is here.

use crate::{DType, EntityRef, Number, PrimaryMap, Result, Tensor, TensorParam};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// What a running kernel needs from its caller.
pub trait Host {
    /// Takes one line of a kernel's output, without its line end.
    fn print(&mut self, line: &str);

    /// Called every few milliseconds. An error stops the run, which returns it.
    fn poll(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The meaning of [`crate::Op::Pause`], where the host runs the kernel.
pub fn pause(nanoseconds: i64) -> u64 {
    static START: OnceLock<Instant> = OnceLock::new();
    std::thread::sleep(Duration::from_nanos(nanoseconds.max(1) as u64));
    START.get_or_init(Instant::now).elapsed().as_nanos() as u64
}

impl Host for Vec<String> {
    fn print(&mut self, line: &str) {
        self.push(line.into());
    }
}

/// Bytes that may be read and written for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *mut u8,
    bytes: u64,
    lifetime: PhantomData<&'a mut [u8]>,
}

/// One span per tensor parameter, in order.
#[derive(Debug, Default)]
pub struct Memory<'a> {
    spans: Vec<Span<'a>>,
    /// Whether the caller vouches for the addresses that the kernel reads from its own arguments.
    trusts_addresses: bool,
}

impl TensorParam {
    /// The bytes from the first element to the end of the last, at a launch.
    pub fn span_bytes(&self, scalars: &[u64]) -> u64 {
        let mut last = 0u64;
        for (size, stride) in self.sizes.iter().zip(&self.strides) {
            let (size, stride) = (size.at_launch(scalars), stride.at_launch(scalars));
            if size <= 0 {
                return 0;
            }
            last = last.saturating_add((size as u64 - 1).saturating_mul(stride.max(0) as u64));
        }
        last.saturating_add(1).saturating_mul(self.dtype.bytes().into())
    }
}

impl<'a> Memory<'a> {
    pub fn new() -> Self {
        Memory::default()
    }

    /// The tensors at these addresses, each as long as its sizes and strides make it.
    ///
    /// # Safety
    /// For `'a`, each tensor must be readable, and writable if the kernel writes it. The same goes for a
    /// tensor of like shape at each address that the kernel uses as an access's base.
    pub unsafe fn from_addresses(
        tensors: &PrimaryMap<Tensor, TensorParam>,
        addresses: &[u64],
        scalars: &[u64],
    ) -> Self {
        let span = |(tensor, &address): (&TensorParam, _)| Span::at(address, tensor.span_bytes(scalars));
        Memory { spans: tensors.values().zip(addresses).map(span).collect(), trusts_addresses: true }
    }

    pub fn push(&mut self, bytes: &'a mut [u8]) {
        self.spans.push(Span { start: bytes.as_mut_ptr(), bytes: bytes.len() as u64, lifetime: PhantomData });
    }

    pub fn tensors(&self) -> usize {
        self.spans.len()
    }

    pub fn span(&self, tensor: Tensor) -> Span<'a> {
        self.spans[tensor.index()]
    }

    /// The `bytes` at an address that a kernel supplied, if they lie in a tensor or the caller vouches for them.
    pub fn span_at(&self, address: u64, bytes: u64) -> Option<Span<'a>> {
        let inside = self.spans.iter().find_map(|span| {
            let offset = address.checked_sub(span.address())?;
            span.holds(offset, bytes).then(|| span.part(offset..offset + bytes))
        });
        inside.or_else(|| (self.trusts_addresses && address != 0).then(|| Span::at(address, bytes)))
    }
}

impl<'a> Span<'a> {
    fn at(address: u64, bytes: u64) -> Self {
        Span { start: std::ptr::with_exposed_provenance_mut(address as usize), bytes, lifetime: PhantomData }
    }

    fn part(self, bytes: Range<u64>) -> Self {
        let start = bytes.start.min(self.bytes);
        let end = bytes.end.clamp(start, self.bytes);
        Span { start: self.start.wrapping_add(start as usize), bytes: end - start, ..self }
    }

    pub fn address(self) -> u64 {
        self.start.addr() as u64
    }

    pub fn bytes(self) -> u64 {
        self.bytes
    }

    #[inline]
    pub fn holds(self, offset: u64, bytes: u64) -> bool {
        offset <= self.bytes && bytes <= self.bytes - offset
    }

    #[inline]
    fn pointer(self, offset: u64, bytes: u32) -> Option<*mut u8> {
        self.holds(offset, bytes.into()).then(|| self.start.wrapping_add(offset as usize))
    }

    /// The 1, 2, 4 or 8 `bytes` at `offset`, extended with zeros; `None` if they are outside.
    #[inline]
    pub fn read(self, offset: u64, bytes: u32) -> Option<u64> {
        let at = self.pointer(offset, bytes)?;
        // SAFETY: `pointer` checked that these bytes are inside the span, which is readable.
        unsafe {
            match bytes {
                1 => Some(at.read().into()),
                2 => Some(at.cast::<u16>().read_unaligned().into()),
                4 => Some(at.cast::<u32>().read_unaligned().into()),
                8 => Some(at.cast::<u64>().read_unaligned()),
                _ => None,
            }
        }
    }

    /// Writes the low 1, 2, 4 or 8 `bytes` of `bits`; `None` if they are outside.
    #[inline]
    pub fn write(self, offset: u64, bytes: u32, bits: u64) -> Option<()> {
        let at = self.pointer(offset, bytes)?;
        // SAFETY: `pointer` checked that these bytes are inside the span, and no reference to them exists.
        unsafe {
            match bytes {
                1 => at.write(bits as u8),
                2 => at.cast::<u16>().write_unaligned(bits as u16),
                4 => at.cast::<u32>().write_unaligned(bits as u32),
                8 => at.cast::<u64>().write_unaligned(bits),
                _ => return None,
            }
        }
        Some(())
    }

    /// Replaces an element and gives the old one. It is atomic if aligned, since other processes may share it.
    pub fn update(self, offset: u64, dtype: DType, change: impl Fn(Number) -> Number) -> Option<Number> {
        let bytes = dtype.bytes();
        let at = self.pointer(offset, bytes)?;
        let next = |old: u64| change(Number::from_bits(dtype, old)).bits();
        if !at.addr().is_multiple_of(bytes as usize) {
            let old = self.read(offset, bytes)?;
            return self.write(offset, bytes, next(old)).map(|()| Number::from_bits(dtype, old));
        }
        macro_rules! update {
            ($atomic:ty) => {{
                // SAFETY: the element is inside the span and aligned.
                let cell = unsafe { <$atomic>::from_ptr(at.cast()) };
                u64::from(cell.fetch_update(SeqCst, SeqCst, |old| Some(next(old.into()) as _)).ok()?)
            }};
        }
        let old = match bytes {
            1 => update!(AtomicU8),
            2 => update!(AtomicU16),
            4 => update!(AtomicU32),
            _ => update!(AtomicU64),
        };
        Some(Number::from_bits(dtype, old))
    }
}
