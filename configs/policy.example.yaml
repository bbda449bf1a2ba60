# A site's policy. The site enforces it itself, whatever a study asks for. These are the defaults.

# Which modalities a study may use, and which columns of clinical and other tables: each field's
# name and every heading that the study gives it. null allows all that the data file names.
# No column under another heading is read, such as "age (years)", unless the data file names it.
modalities: null
fields: null

# The fewest sites and patients that a total with this site's data in it may cover. Without
# noise, each class needs that many patients too.
min_sites: 3
min_patients: 10

# Whether the coordinator may see this site's own accuracy, apart from the other sites'.
share_own_metrics: false

# Whether the others may start over without this site after it has contributed. The coordinator can
# then subtract two totals, and see this site's own sums. A private run may go on without it even
# with false: its sums then show only under the noise, within the study's epsilon.
may_be_left_behind: false

# true gives up differential privacy. A coordinator that crafts its questions can then recover a
# patient's record.
trust_coordinator: false

# The epsilon that all studies together may spend on one patient, and the largest delta of a study.
epsilon_budget: 8
max_delta: 1.0e-5

# A study's masks and noise must hold when this many other sites side with the coordinator.
colluding_sites: 1

# true adds all of the noise here, and relies on no other site. It costs accuracy.
add_whole_noise: false
