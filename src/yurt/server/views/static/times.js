// Puts times into the reader's zone. Without this, they are in UTC and say so.
const twoDigits = (number) => String(number).padStart(2, "0");
const localDay = (date) =>
  `${date.getFullYear()}-${twoDigits(date.getMonth() + 1)}-${twoDigits(date.getDate())}`;
const localClock = (date) => [date.getHours(), date.getMinutes(), date.getSeconds()].map(twoDigits).join(":");

function localizeTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    time.textContent = `${localDay(date)} ${localClock(date)}`;
  }
  for (const axis of root.querySelectorAll(".ticks")) {
    const ticks = [...axis.querySelectorAll("[data-time]")];
    const length = ticks.every((tick) => tick.dataset.time % 60 === 0) ? 5 : 8;
    for (const tick of ticks) tick.textContent = localClock(new Date(tick.dataset.time * 1000)).slice(0, length);
  }
}

function localizeForm(form) {
  const fields = [...form.querySelectorAll("[type=datetime-local]")];
  for (const field of fields.filter((each) => each.defaultValue)) {
    const date = new Date(`${field.defaultValue}Z`);
    field.defaultValue = `${localDay(date)}T${localClock(date)}`;
  }
  form.addEventListener("formdata", ({ formData }) => {
    for (const field of fields.filter((each) => each.value)) {
      formData.set(field.name, new Date(field.value).toISOString());
    }
    for (const [name, value] of [...formData]) if (!value) formData.delete(name);
  });
}

localizeTimes(document);
document.querySelectorAll("form").forEach(localizeForm);
document.getElementById("zone").textContent = `Times are in ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`;
