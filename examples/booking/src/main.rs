#[tokio::main]
async fn main() -> std::process::ExitCode {
    booking_operator::operator().main().await
}
