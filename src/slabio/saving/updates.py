# Forwarded
from slabio.saving.update import Updates as Updates
from slabio.saving.update import as_companion as as_companion
from slabio.saving.update import check_already_there as check_already_there
from slabio.saving.update import conversion_into as conversion_into
from slabio.saving.update import extends as extends
from slabio.saving.update import is_one_step as is_one_step
from slabio.saving.update import plan_append as plan_append
from slabio.saving.update import plan_region as plan_region
from slabio.saving.update import recount_into as recount_into
from slabio.saving.update import with_inherited_units as with_inherited_units
from slabio.saving.update import with_static_variables as with_static_variables
