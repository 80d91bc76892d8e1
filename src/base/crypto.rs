//! Random bytes and hashes.

#[expect(clippy::expect_used, reason = "without the kernel's generator, no secret can be made")]
pub fn random<const N: usize>() -> [u8; N] {
    let generated = ring::rand::generate(&ring::rand::SystemRandom::new());
    generated.expect("getrandom failed").expose()
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    ring::digest::digest(&ring::digest::SHA256, bytes.as_ref()).as_ref().to_vec()
}

#[cfg(feature = "server")]
pub fn use_ring_for_tls() {
    #[expect(deprecated, reason = "SSH needs ring already, and the other provider is a second cryptography library")]
    // It fails only if a provider is installed already, by an earlier call of this function.
    let _ = rustls::crypto::ring::default_provider().install_default();
}
