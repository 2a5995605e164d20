//! Decides how far TLS and logins are on in the next pod.
//!
//! Brokers at neighbouring steps understand each other, so a switch is one roll for each step. The
//! step comes from what the pods run, and is recorded nowhere else.

/// The values of one of the broker's flags, from off to fully on.
pub trait StagedFlag: Copy + Ord + 'static {
    const FLAG: &'static str;
    /// The first step is the absence of the flag.
    const STEPS: &'static [(Self, &'static str)];

    fn index(self) -> usize {
        Self::STEPS.iter().take_while(|(step, _)| *step < self).count()
    }

    fn arg(self) -> String {
        format!("{}={}", Self::FLAG, Self::STEPS[self.index()].1)
    }

    fn in_args(args: &[String]) -> Self {
        let mut steps = Self::STEPS.iter().map(|(step, _)| *step);
        steps.find(|step| args.contains(&step.arg())).unwrap_or(Self::STEPS[0].0)
    }

    /// As near to `self` as a broker can be while it still understands all that run.
    fn approach(self, running: impl Iterator<Item = Self> + Clone) -> Self {
        let indexes = running.map(Self::index);
        let (Some(lowest), Some(highest)) = (indexes.clone().min(), indexes.max()) else {
            return self;
        };
        Self::STEPS[self.index().max(highest.saturating_sub(1)).min(lowest + 1)].0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsStep {
    #[default]
    Off,
    /// Listeners take both, and the broker dials plaintext.
    Accept,
    /// Listeners take both, and the broker dials TLS.
    Dial,
    Require,
}

impl StagedFlag for TlsStep {
    const FLAG: &'static str = "--tls-mode";
    const STEPS: &'static [(Self, &'static str)] = &[
        (Self::Off, "off"),
        (Self::Accept, "accept"),
        (Self::Dial, "dial"),
        (Self::Require, "require"),
    ];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum LoginStep {
    #[default]
    Off,
    /// Clients may log in, and those that don't are still served.
    Optional,
    Require,
}

impl StagedFlag for LoginStep {
    const FLAG: &'static str = "--login-mode";
    const STEPS: &'static [(Self, &'static str)] =
        &[(Self::Off, "off"), (Self::Optional, "optional"), (Self::Require, "require")];
}

/// How far one broker has TLS and logins on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Protection {
    pub tls: TlsStep,
    pub login: LoginStep,
}

impl Protection {
    pub fn in_args(args: &[String]) -> Self {
        Self { tls: TlsStep::in_args(args), login: LoginStep::in_args(args) }
    }

    /// What a new pod runs, on the way to `self`, beside pods that run `running`.
    pub fn approach(self, running: &[Self]) -> Self {
        Self {
            tls: self.tls.approach(running.iter().map(|pod| pod.tls)),
            login: self.login.approach(running.iter().map(|pod| pod.login)),
        }
    }

    /// Whether `self` lets in clients that both `from` and `wanted` keep out.
    pub fn falls_back(self, from: Self, wanted: Self) -> bool {
        self.tls < from.tls.min(wanted.tls) || self.login < from.login.min(wanted.login)
    }

    /// What every one of `running` has reached.
    pub fn least(running: &[Self]) -> Self {
        Self {
            tls: running.iter().map(|pod| pod.tls).min().unwrap_or_default(),
            login: running.iter().map(|pod| pod.login).min().unwrap_or_default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::{TlsStep::*, *};

    fn next(wanted: TlsStep, running: &[TlsStep]) -> TlsStep {
        wanted.approach(running.iter().copied())
    }

    #[test]
    fn a_new_cluster_starts_protected_and_a_running_one_takes_a_step_at_a_time() {
        assert_eq!(next(Require, &[]), Require);
        assert_eq!(next(Require, &[Off, Accept]), Accept);
        assert_eq!(next(Require, &[Accept, Accept]), Dial);
        assert_eq!(next(Dial, &[Dial, Dial]), Dial);
        assert_eq!(next(Off, &[Require, Dial]), Dial);
    }

    #[test]
    fn a_step_down_is_falling_back_only_if_the_spec_does_not_ask_for_it() {
        let [off, optional, required] = [LoginStep::Off, LoginStep::Optional, LoginStep::Require]
            .map(|login| Protection { tls: Require, login });
        assert!(optional.falls_back(required, required));
        assert!(Protection { tls: Dial, ..required }.falls_back(required, required));
        assert!(!optional.falls_back(required, off));
        assert!(!optional.falls_back(off, required));
    }

    #[test]
    fn a_step_is_read_back_from_its_flag() {
        for (step, _) in TlsStep::STEPS {
            assert_eq!(TlsStep::in_args(&[LoginStep::Require.arg(), step.arg()]), *step);
        }
    }

    #[test]
    fn brokers_always_understand_each_other_however_pods_and_the_spec_change() {
        let reaches = |from, to| if from >= Dial { to >= Accept } else { to <= Dial };
        for seed in 0..200 {
            let mut random = StdRng::seed_from_u64(seed);
            let (mut pods, mut wanted) = (vec![Off; random.random_range(1..6)], Require);
            for _ in 0..50 {
                if random.random_bool(0.1) {
                    wanted = [Off, Dial, Require][random.random_range(0..3)];
                }
                pods.remove(random.random_range(0..pods.len()));
                pods.push(next(wanted, &pods));
                let all_reach = pods.iter().all(|a| pods.iter().all(|b| reaches(*a, *b)));
                assert!(all_reach, "seed {seed}: {pods:?}");
            }
            for _ in 0..3 * pods.len() {
                let step = next(wanted, &pods);
                let Some(outdated) = pods.iter().position(|pod| *pod != step) else { break };
                pods.remove(outdated);
                pods.push(next(wanted, &pods));
            }
            assert!(pods.iter().all(|pod| *pod == wanted), "seed {seed}: {pods:?}");
        }
    }
}
