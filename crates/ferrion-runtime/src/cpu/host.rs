//! What this machine's CPU can do.

use ferrion_codegen::cpu::{Isa, Target};
use ferrion_ir::{Error, ErrorKind, Result};
use std::sync::OnceLock;

/// This machine, with `threads` threads at work. `FERRION_CPU_ISA` may name a lesser instruction set.
pub fn target(threads: usize) -> Result<Target> {
    static CACHES: OnceLock<[Option<u32>; 2]> = OnceLock::new();
    let isa = choose_isa(&crate::environment::variable("CPU_ISA").unwrap_or_default())?;
    let [l1, l2] = *CACHES.get_or_init(|| [1, 2].map(data_cache_bytes));
    let (bf16_dot, int8_dot) = dot_extensions(isa);
    let baseline = Target::baseline(isa);
    Ok(Target {
        isa,
        bf16_dot,
        int8_dot,
        threads: threads.clamp(1, 1 << 16) as u32,
        l1_bytes: l1.unwrap_or(baseline.l1_bytes),
        l2_bytes: l2.unwrap_or(baseline.l2_bytes),
    })
}

/// The instruction sets that run here, best first.
pub fn supported_isas() -> Vec<Isa> {
    Isa::ALL.into_iter().filter(|&isa| is_supported(isa)).collect()
}

fn choose_isa(forced: &str) -> Result<Isa> {
    let supported = supported_isas();
    let chosen = supported.iter().find(|isa| forced.is_empty() || isa.name().eq_ignore_ascii_case(forced));
    chosen.copied().ok_or_else(|| {
        let names: Vec<_> = supported.iter().map(|isa| isa.name()).collect();
        Error::new(
            ErrorKind::InvalidConfig,
            format!("FERRION_CPU_ISA is {forced:?}, which this CPU cannot run"),
        )
        .remedy(format!("Unset it, or choose one of: {}.", names.join(", ")))
    })
}

fn is_supported(isa: Isa) -> bool {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => {
            is_supported(Isa::Avx2)
                && is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl")
        }
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => {
            is_x86_feature_detected!("avx2")
                && is_x86_feature_detected!("fma")
                && is_x86_feature_detected!("f16c")
        }
        Isa::Neon => cfg!(target_arch = "aarch64"),
        _ => isa == Isa::Portable,
    }
}

/// Whether there are dot products of bf16 and of int8.
fn dot_extensions(isa: Isa) -> (bool, bool) {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => (is_x86_feature_detected!("avx512bf16"), is_x86_feature_detected!("avx512vnni")),
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => (
            std::arch::is_aarch64_feature_detected!("bf16"),
            std::arch::is_aarch64_feature_detected!("dotprod"),
        ),
        _ => (false, false),
    }
}

fn data_cache_bytes(level: u32) -> Option<u32> {
    (0..8).find_map(|index| {
        let read = |name: &str| {
            std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}")).ok()
        };
        if read("level")?.trim().parse() != Ok(level) || read("type")?.trim() == "Instruction" {
            return None;
        }
        read("size")?.trim().strip_suffix('K')?.parse::<u32>().ok().filter(|&kib| kib > 0)?.checked_mul(1024)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_instruction_set_is_refused_with_the_choices() {
        assert_eq!(choose_isa("Portable"), Ok(Isa::Portable));
        let error = choose_isa("avx9000").unwrap_err();
        assert!(error.cause.contains("avx9000") && error.remedy.contains("portable"), "{error}");
    }
}
