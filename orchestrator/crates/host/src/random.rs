//! Random bytes from the kernel.

/// Returns `N` random bytes that are fit for secrets.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("every kernel that Flashpan runs on has getrandom");
    bytes
}
